#include "engine/batching.h"

#include <utility>

namespace gloam {
namespace {

// It is negative while a prompt has more answers than there are places.
int64_t free_places(const Batching::Replica& replica) {
  int64_t free = replica.places - std::ssize(replica.running) - std::ssize(replica.waiting);
  for (const Range answers : replica.prefills) free -= answers.size();
  return free;
}

}  // namespace

// A prompt's answers share one prefill, unless they are so many that other replicas would stand idle.
Batching::Batching(int64_t prompts, int64_t answers_per_prompt, int64_t batch_size, int64_t replicas)
    : answers_per_prompt_(answers_per_prompt), unstarted_{0, prompts * answers_per_prompt} {
  const int64_t places = std::min(batch_size, unstarted_.size());
  for (int64_t index = 0; index < replicas; ++index) replicas_.push_back({share(places, replicas, index).size()});
  most_per_prefill_ = ceil_div(std::max(places, answers_per_prompt), std::clamp<int64_t>(places, 1, replicas));
}

bool Batching::next_step(const std::function<bool(int64_t answer)>& has_finished) {
  for (Replica& replica : replicas_) {
    std::erase_if(replica.running, has_finished);
    for (const Range answers : std::exchange(replica.prefills, {})) {
      for (int64_t answer = answers.begin; answer < answers.end; ++answer) {
        if (!has_finished(answer)) replica.waiting.push_back(answer);
      }
    }
    for (; !replica.waiting.empty() && std::ssize(replica.running) < replica.places; replica.waiting.pop_front()) {
      replica.running.push_back(replica.waiting.front());
    }
  }
  admit();
  return std::ranges::any_of(replicas_, [](const Replica& replica) { return free_places(replica) < replica.places; });
}

void Batching::admit() {
  while (!unstarted_.empty()) {
    Replica& emptiest = *std::ranges::max_element(replicas_, {}, free_places);
    if (free_places(emptiest) <= 0) return;
    const int64_t end_of_prompt = round_up(unstarted_.begin + 1, answers_per_prompt_);
    const int64_t end = std::min(end_of_prompt, unstarted_.begin + most_per_prefill_);
    emptiest.prefills.push_back({std::exchange(unstarted_.begin, end), end});
  }
}

}  // namespace gloam
