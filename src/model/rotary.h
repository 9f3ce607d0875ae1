// Rotary position embeddings.
#pragma once

#include "formats/config.h"
#include "ops/rowwise.h"

namespace gloam {

class Rotary {
 public:
  // `width` channels of a head turn. The config gives the frequencies, in transformers' old spelling or its new one.
  Rotary(const Config& config, int64_t width);

  // positions: [tokens], int64
  ops::Angles at(const Tensor& positions) const;

 private:
  Tensor frequencies_;  // [width / 2]
};

}  // namespace gloam
