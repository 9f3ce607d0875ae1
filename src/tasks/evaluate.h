#pragma once

#include "methods/scoring.h"
#include "tasks/settings.h"

namespace gloam {

// The cross-entropy of a dataset's answers. Those that are rejected or undesirable are counted apart.
struct Losses {
  Evaluation preferred;
  Evaluation rejected;
};

// `logprobs` gets a JSON line for each sample, and appears only when it is whole.
Losses evaluate(const JobSettings& settings, const std::optional<fs::path>& logprobs, World& world);

// For a dataset of prompts: the metrics of one answer to each, as a run's evaluation gives them.
Json evaluate_answers(const JobSettings& settings, World& world);

}  // namespace gloam
