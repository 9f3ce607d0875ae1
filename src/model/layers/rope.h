// Rotary position embeddings (RoPE).
#pragma once

#include "formats/config.h"
#include "ops/rowwise.h"

namespace gloam {

class Rope {
 public:
  // `width` channels of a head turn. The config gives the frequencies, in transformers' old spelling or its new one.
  Rope(const Config& config, int64_t width);

  bool turns() const { return frequencies_.numel() > 0; }

  // positions: [tokens], int64
  ops::Angles at(const Tensor& positions) const;

 private:
  Tensor frequencies_;  // [width / 2]
  double magnitude_ = 1;
};

// How many of a head's channels turn. A family that turns them all has no `usual_share`, and refuses any other.
int64_t rotary_width(const Config& config, int64_t head_width, std::optional<double> usual_share);

// The factor by which YaRN sharpens the softmax of latent attention, and otherwise 1.
double long_context_sharpening(const Config& config);

}  // namespace gloam
