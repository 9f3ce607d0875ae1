#pragma once

#include "train/settings.h"

namespace gloam {

struct Evaluation {
  int64_t samples = 0;
  int64_t tokens = 0;
  int64_t labelled_tokens = 0;
  double summed_loss = 0;
};

// `logprobs` gets a JSON line for each sample, and appears only when it is whole.
Evaluation evaluate(const JobSettings& settings, const std::optional<fs::path>& logprobs, World& world);

}  // namespace gloam
