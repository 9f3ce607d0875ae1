#pragma once

#include "tasks/settings.h"

namespace gloam {

struct Evaluation {
  int64_t samples = 0;
  int64_t tokens = 0;
  int64_t labelled_tokens = 0;
  double summed_loss = 0;

  double loss() const { return summed_loss / static_cast<double>(labelled_tokens); }
};

// Enough to keep every rank busy.
int64_t tokens_to_score_at_once(const Engine& engine, int64_t longest_sample);

// Quietly, on a model in training. The loss may not be finite.
Evaluation measure_loss(const Dataset& dataset, Engine& engine);

// The same for the whole training loss, as a mean over the tokens. It discards the engine's gradients.
double measure_objective(const Dataset& dataset, bool needs_labels, Engine& engine);

// `logprobs` gets a JSON line for each sample, and appears only when it is whole.
Evaluation evaluate(const JobSettings& settings, const std::optional<fs::path>& logprobs, World& world);

}  // namespace gloam
