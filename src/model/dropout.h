// LoRA's dropout. Whether an element is dropped is a function of its token's seeds and its channel's, and of nothing
// else. So every layout, packing and recomputation draws the same mask, and none is kept.
#pragma once

#include "tensor/tensor.h"

namespace gloam {

// [count, 2], int32, on the compute device: the seeds of tokens or of channels, from a number that identifies each.
Tensor dropout_seeds(uint64_t seed, std::span<const int64_t> identities);

// `x`, [tokens, channels], with that share of its elements set to 0. The rest are not scaled.
Tensor dropped(const Tensor& x, double rate, const Tensor& token_seeds, const Tensor& channel_seeds);

// The tokens that the projections are being applied to.
struct DropoutTokens {
  Tensor seeds{};  // undefined in a pass without dropout
  Range own{};     // see parallel/token_layout.h

  // A projection is given all of them, or only this rank's own.
  Tensor of_input(const Tensor& x) const;
};

// Puts some tokens in force, for as long as it exists.
class DropoutScope {
 public:
  DropoutScope(DropoutTokens& in_force, DropoutTokens tokens)
      : in_force_(&in_force), before_(std::exchange(in_force, std::move(tokens))) {}
  DropoutScope(const DropoutScope&) = delete;
  DropoutScope& operator=(const DropoutScope&) = delete;
  ~DropoutScope() { *in_force_ = std::move(before_); }

 private:
  DropoutTokens* in_force_;
  DropoutTokens before_;
};

}  // namespace gloam
