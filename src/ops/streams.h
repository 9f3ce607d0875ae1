#pragma once

#include "formats/tensor.h"

namespace gloam::ops {

// Each token's streams, followed by its row of `extra` if that is defined, mixed by the token's own matrix.
// streams: [tokens, n, width]. extra: [tokens, width]. weights: [tokens, m, n or n + 1], float32. Returns [tokens, m,
// width].
Tensor mix_streams(const Tensor& streams, const Tensor& extra, const Tensor& weights);

}  // namespace gloam::ops
