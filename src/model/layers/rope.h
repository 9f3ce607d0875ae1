// Rotary position embeddings (RoPE).
#pragma once

#include "formats/config.h"
#include "ops/rowwise.h"

namespace gloam {

class Rope {
 public:
  // `width` channels of a head turn. The config gives the frequencies, in transformers' old spelling or its new one.
  Rope(const Config& config, int64_t width);

  // positions: [tokens], int64
  ops::Angles at(const Tensor& positions) const;

 private:
  Tensor frequencies_;  // [width / 2]
  double magnitude_ = 1;
};

// The factor by which YaRN sharpens the softmax of latent attention, and otherwise 1.
double long_context_sharpening(const Config& config);

}  // namespace gloam
