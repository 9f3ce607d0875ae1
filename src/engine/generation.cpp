// Engine::generate. A step is one run of the executor: a micro-batch with a token of each running answer, and then the
// prefills of new prompts. The last stage draws the tokens, and all ranks learn them in one exchange.
#include "base/random.h"
#include "device/gpu.h"
#include "engine/batching.h"
#include "engine/engine.h"
#include "kernels/cpu/threads.h"

namespace gloam {
namespace {

constexpr int64_t kUsualAnswersPerReplica = 16;
constexpr int64_t kFewTokens = 32;  // which reach about two thirds of GLM-5's experts

// A run of a micro-batch. If it reaches the end of its sequence, all its `answers` draw from its last row.
struct Piece {
  Range answers;
  Range positions;
};

struct PlannedMicroBatch {
  Phase phase;
  std::vector<Piece> pieces{};
};

class Generation {
 public:
  Generation(Executor& executor, const Engine& engine, const std::vector<Prompt>& prompts, const Sampling& sampling)
      : executor_(executor),
        engine_(engine),
        mesh_(engine.model().mesh()),
        prompts_(prompts),
        sampling_(sampling),
        answers_(prompts.size() * sampling.answers_per_prompt),
        batching_(std::ssize(prompts), sampling.answers_per_prompt,
                  sampling.batch_size.value_or(kUsualAnswersPerReplica * mesh_.slice_replicas.size()),
                  mesh_.slice_replicas.size()),
        cache_(own().places + 1) {  // the extra slot holds a prefill whose answers wait
    for (const Prompt& prompt : prompts) rooms_.push_back(engine.room_after(prompt, sampling));
  }

  std::vector<Answer> run(const GenerationHooks& hooks) && {
    while (batching_.next_step([this](int64_t answer) { return answers_[answer].finish != Finish::kNotYet; })) {
      const std::vector<int64_t> drawing = list_drawing_answers();
      make_room();
      run_step(hooks.observer);
      draws_.back() = hooks.is_cancelled && hooks.is_cancelled() ? 1 : 0;
      const Tensor all = mesh_.all.all_reduce(at::tensor(draws_, at::kDouble));
      const auto* draw = all.const_data_ptr<double>();
      for (const int64_t answer : drawing) {
        append(answer, static_cast<int64_t>(draw[0]), static_cast<float>(draw[1]));
        if (hooks.on_token) hooks.on_token(answer, answers_[answer]);
        draw += 2;
      }
      if (*draw > 0) break;
    }
    return std::move(answers_);
  }

 private:
  const Batching::Replica& own() const { return batching_.replicas()[mesh_.slice_replicas.rank()]; }
  int64_t prompt_index(int64_t answer) const { return answer / sampling_.answers_per_prompt; }
  const std::vector<int64_t>& prompt_of(int64_t answer) const { return prompts_[prompt_index(answer)].ids; }
  int64_t length_of(int64_t answer) const { return std::ssize(prompt_of(answer)) + std::ssize(answers_[answer].ids); }

  // Those of all replicas, each of which gets its place in `draws_`.
  std::vector<int64_t> list_drawing_answers() {
    std::vector<int64_t> drawing;
    for (const Batching::Replica& replica : batching_.replicas()) {
      if (&replica == &own()) next_draw_ = drawing.size();
      drawing.insert(drawing.end(), replica.running.begin(), replica.running.end());
      for (const Range answers : replica.prefills) {
        for (int64_t answer = answers.begin; answer < answers.end; ++answer) drawing.push_back(answer);
      }
    }
    draws_.assign(2 * drawing.size() + 1, 0);
    return drawing;
  }

  // The answers of a prefill share its slot, and each takes a copy before it first writes.
  void make_room() {
    for (const int64_t answer : own().running) {
      if (KvCache::Slot& slot = slot_of_.at(answer); sharers_[slot] > 1) {
        --sharers_[slot];
        slot = cache_.copy(slot);
        sharers_[slot] = 1;
      }
      cache_.grow(slot_of_[answer], length_of(answer));
    }
    for (const Range answers : own().prefills) {
      const KvCache::Slot slot = cache_.allocate();
      cache_.grow(slot, length_of(answers.begin));
      sharers_[slot] = answers.size();
      for (int64_t answer = answers.begin; answer < answers.end; ++answer) slot_of_[answer] = slot;
    }
  }

  // Only a prompt that is longer than a micro-batch is cut, and each later part of it then opens one.
  std::vector<PlannedMicroBatch> plan_prefills(const Batching::Replica& replica) const {
    const int64_t most = ceil_div(engine_.micro_batch_tokens(), mesh_.context.size());  // as a rank has in training
    std::vector<PlannedMicroBatch> planned;
    int64_t room = 0;
    for (const Range answers : replica.prefills) {
      for (const Range positions : pieces({0, length_of(answers.begin)}, most)) {
        if (positions.size() > room) {
          planned.push_back({Phase::kPrefill});
          room = most;
        }
        planned.back().pieces.push_back({answers, positions});
        room -= positions.size();
      }
    }
    return planned;
  }

  // All replicas run as many micro-batches, some perhaps empty, so that their exchanges of experts and weights meet.
  std::vector<PlannedMicroBatch> plan_step() const {
    std::vector<PlannedMicroBatch> planned = plan_prefills(own());
    bool decodes = false;
    for (const Batching::Replica& replica : batching_.replicas()) {
      planned.resize(std::max(planned.size(), plan_prefills(replica).size()), {Phase::kPrefill});
      decodes = decodes || !replica.running.empty();
    }
    if (!decodes) return planned;
    std::vector<Piece>& tokens = planned.insert(planned.begin(), {Phase::kDecode})->pieces;
    for (const int64_t answer : own().running) {
      tokens.push_back({{answer, answer + 1}, {length_of(answer) - 1, length_of(answer)}});
    }
    return planned;
  }

  LabelledMicroBatch pack(const PlannedMicroBatch& planned) {
    std::vector<CachedRuns::Part> parts;
    std::vector<int64_t> ids;
    for (const auto& [answers, positions] : planned.pieces) {
      parts.push_back({slot_of_.at(answers.begin), positions});
      if (planned.phase == Phase::kDecode) {
        ids.push_back(answers_[answers.begin].ids.back());
      } else {
        const auto prompt = prompt_of(answers.begin).begin();
        ids.insert(ids.end(), prompt + positions.begin, prompt + positions.end);
      }
    }
    CachedRuns cached(cache_, planned.phase, parts);
    LabelledMicroBatch packed{
        engine_.model().make_micro_batch({cached.layout_runs(), mesh_}, ids, engine_.execution().attention)};
    packed.inputs.cache = std::move(cached);
    packed.batch_rows = places_of(planned);
    return packed;
  }

  static Tensor places_of(const PlannedMicroBatch& planned) {
    std::vector<int64_t> places;
    for (const auto& [answers, positions] : planned.pieces) {
      for (int64_t position = positions.begin; position < positions.end; ++position) {
        places.push_back(answers.begin * kPlacesPerAnswer + position);
      }
    }
    return index_tensor(places);
  }

  void run_step(ChoiceObserver* observer) {
    const std::vector<PlannedMicroBatch> planned = plan_step();
    size_t at_head = 0;  // every schedule brings the micro-batches there in order
    const auto head = [&](const LabelledMicroBatch& packed, const Tensor& features, int64_t /*variant*/) {
      draw(planned[at_head++], packed.inputs, features);
      return Tensor();
    };
    int64_t prefilled = 0;
    for (const Range answers : own().prefills) prefilled += length_of(answers.begin);
    executor_.run({.micro_batches = std::ssize(planned),
                   .pack = [&](int64_t index) { return pack(planned[index]); },
                   .head = head,
                   .observer = observer,
                   .by_unit = mesh_.pipeline.size() == 1,  // stages would have to wait for each other
                   .few_tokens = prefilled <= kFewTokens});
  }

  // On the host, so that the draws are the same on any device.
  void draw(const PlannedMicroBatch& planned, const MicroBatch& inputs, const Tensor& features) {
    std::vector<int64_t> rows;
    std::vector<std::pair<int64_t, int64_t>> drawing;  // an answer, and its place in `rows`
    for (size_t index = 0; index < planned.pieces.size(); ++index) {
      const auto& [answers, positions] = planned.pieces[index];
      if (positions.end < length_of(answers.begin)) continue;
      for (int64_t answer = answers.begin; answer < answers.end; ++answer) drawing.emplace_back(answer, rows.size());
      rows.push_back(inputs.layout.runs()[index].rows.end - 1);
    }
    if (rows.empty()) return;
    Tensor logits = engine_.model().decoder().head.logits(features, inputs, index_tensor(rows, compute_device()));
    if (mesh_.tensor.rank() > 0) return;
    logits = logits.cpu().contiguous();
    const std::span<const float> all(logits.const_data_ptr<float>(), logits.numel());
    const int64_t vocabulary = logits.size(1);
    kernels::parallel_for(std::ssize(drawing), [&](int64_t index) {
      const auto [answer, row] = drawing[index];
      const uint64_t seed = derive(derive(sampling_.seed, prompt_index(answer)), answer % sampling_.answers_per_prompt);
      const kernels::SampledToken token = kernels::sample_token(
          all.subspan(row * vocabulary, vocabulary), sampling_.rule, derive(seed, answers_[answer].ids.size()));
      draws_[2 * (next_draw_ + index)] = static_cast<double>(token.id);
      draws_[2 * (next_draw_ + index) + 1] = token.logprob;
    });
    next_draw_ += drawing.size();
  }

  void append(int64_t index, int64_t id, float logprob) {
    require<SharedError>(std::isfinite(logprob), prompts_[prompt_index(index)].name,
                         ": the model's logits are not finite. Check its weights and its adapter.");
    Answer& answer = answers_[index];
    answer.ids.push_back(id);
    answer.logprobs.push_back(logprob);
    if (std::ssize(answer.ids) == rooms_[prompt_index(index)]) answer.finish = Finish::kLength;
    if (std::ranges::count(sampling_.stop_ids, id) > 0) answer.finish = Finish::kStop;
    if (answer.finish == Finish::kNotYet) return;
    if (const auto own = slot_of_.extract(index); own && --sharers_[own.mapped()] == 0) cache_.free(own.mapped());
  }

  Executor& executor_;
  const Engine& engine_;
  const Mesh& mesh_;
  const std::vector<Prompt>& prompts_;
  const Sampling& sampling_;
  std::vector<int64_t> rooms_;  // by prompt: the most tokens of an answer
  std::vector<Answer> answers_;
  Batching batching_;

  // Of this rank's replica.
  KvCache cache_;
  std::map<int64_t, KvCache::Slot> slot_of_;
  std::map<KvCache::Slot, int64_t> sharers_;

  // An id and its log-probability for each answer that draws in this step, and last whether to cancel. One rank writes
  // each answer's, and the others leave them 0.
  std::vector<double> draws_;
  size_t next_draw_ = 0;
};

}  // namespace

int64_t Engine::room_after(const Prompt& prompt, const Sampling& sampling) const {
  const int64_t vocabulary = model().config().size("vocab_size");
  require<SharedError>(!prompt.ids.empty(), prompt.name, " has no tokens.");
  for (const int64_t id : prompt.ids) {
    require<SharedError>(0 <= id && id < vocabulary, prompt.name, " has the id ", id,
                         ", but the model's vocab_size is ", vocabulary,
                         ". Check that the model and the tokenizer belong together.");
  }
  if (sampling.max_new_tokens && !sampling.within_context) return *sampling.max_new_tokens;
  const int64_t context = model().config().size("max_position_embeddings", Config::kLargestSize);
  require<SharedError>(std::ssize(prompt.ids) < context, prompt.name, " has ", counted(std::ssize(prompt.ids), "token"),
                       ", which leaves no room in the model's context of ", grouped_digits(context),
                       ". Shorten it, or go beyond with --max-new-tokens.");
  return std::min(context - std::ssize(prompt.ids), sampling.max_new_tokens.value_or(context));
}

std::vector<Answer> Engine::generate(const std::vector<Prompt>& prompts, const Sampling& sampling,
                                     const GenerationHooks& hooks) {
  const auto& [temperature, top_k, top_p] = sampling.rule;
  require<SharedError>(temperature >= 0 && top_k >= 0 && 0 < top_p && top_p <= 1,
                       "the temperature and top-k must be 0 or more, and top-p more than 0 and at most 1.");
  require<SharedError>(
      std::min({sampling.max_new_tokens.value_or(1), sampling.answers_per_prompt, sampling.batch_size.value_or(1)}) > 0,
      "the numbers of new tokens, of answers and of those in flight must each be at least 1.");
  for (const int64_t id : sampling.stop_ids) {
    require<SharedError>(0 <= id && id < model().config().size("vocab_size"), "the stop token has the id ", id,
                         ", but the model's vocab_size is ", model().config().size("vocab_size"), ".");
  }
  return Generation(executor_, *this, prompts, sampling).run(hooks);
}

}  // namespace gloam
