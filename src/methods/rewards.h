// Has the user's functions score answers, in a process of their own: see python/gloam_worker/rewards.
#pragma once

#include "methods/go_between.h"
#include "methods/method.h"

namespace gloam {

// A prompt of the dataset with its answers.
struct AnswerGroup {
  int64_t example;
  Prompt prompt;
  std::span<const Answer> answers;
};

struct Verdicts {
  Tensor rewards;  // see objectives/advantages.h. It is undefined if there are no functions.
  Json metrics;    // each function's mean, and what they have logged
  Json questions;  // for each group. These and the texts are null if the model has no tokenizer.
  Json texts;      // for each answer
};

class Rewards {
 public:
  // The functions are imported now, so that a fault in one does not wait for the first answers.
  Rewards(const OnPolicySettings& settings, const fs::path& model, const Json& text_options, GoBetween& go_between);

  // The model's own, and those of the settings.
  const std::vector<int64_t>& stop_ids() const { return stop_ids_; }

  // Of the files that the functions are in.
  uint64_t fingerprint() const { return fingerprint_; }

  // `moment` has the steps that are finished, as TRL counts.
  Verdicts judge(const Dataset& dataset, std::span<const AnswerGroup> groups, Moment moment);

 private:
  GoBetween* go_between_;
  Json text_;  // the fields that every request has
  std::vector<double> weights_;
  std::vector<std::string> names_;
  std::vector<int64_t> stop_ids_;
  uint64_t fingerprint_ = 0;
};

}  // namespace gloam
