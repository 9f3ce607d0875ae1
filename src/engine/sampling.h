// What Engine::generate is given, and what it returns.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "kernels/cpu/sampling.h"

namespace gloam {

class ChoiceObserver;

struct Prompt {
  std::vector<int64_t> ids;
  std::string name = "the prompt";  // for messages
};

struct Sampling {
  kernels::SamplingRule rule{};
  // An answer's draws depend on this, on its prompt's index and on its own among that prompt's answers.
  uint64_t seed = 0;
  std::vector<int64_t> stop_ids{};
  std::optional<int64_t> max_new_tokens{};  // nothing for the end of the model's context
  int64_t answers_per_prompt = 1;
  std::optional<int64_t> batch_size{};  // the answers in flight, over all ranks together
  bool within_context = false;          // whether the context's end stops an answer even before `max_new_tokens`
};

// Greedy, unless that would leave a setting with nothing to do.
inline double usual_temperature(const Sampling& sampling) {
  return sampling.answers_per_prompt > 1 || sampling.rule.top_k > 0 || sampling.rule.top_p < 1 ? 1 : 0;
}

enum class Finish : uint8_t { kNotYet, kStop, kLength };

struct Answer {
  std::vector<int64_t> ids;  // with the token that stopped it
  std::vector<float> logprobs;
  Finish finish = Finish::kNotYet;
};

// In generation, a row's place in the batch is its answer's number times this, plus its position. A prefill's rows
// belong to the first of the answers that share it.
inline constexpr int64_t kPlacesPerAnswer = int64_t{1} << 32U;

struct GenerationHooks {
  // Sees an answer each time that it has grown. Answers are numbered through all prompts.
  std::function<void(int64_t index, const Answer& answer)> on_token = nullptr;
  // Is asked at each step. If it is true on any rank, all return the answers as they are.
  std::function<bool()> is_cancelled = nullptr;
  ChoiceObserver* observer = nullptr;
};

}  // namespace gloam
