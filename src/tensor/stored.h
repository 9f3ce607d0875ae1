// A tensor in the precision that it is stored in, which may be FP8 codes with a scale for each block.
#pragma once

#include <array>

#include "tensor/tensor.h"

namespace gloam {

struct Stored {
  Tensor values;
  Tensor scales{};                     // FP8 only: [row blocks, column blocks], float32
  std::array<int64_t, 2> block{1, 1};  // the extent of a block
  std::array<int64_t, 2> origin{};     // where `values` starts, counted from the corner of the first block

  Stored() = default;
  Stored(Tensor plain) : values(std::move(plain)) {}  // NOLINT(*-explicit-*): a plain tensor is the common case

  // Views. They may cut through blocks.
  Stored slice(int64_t dimension, Range range) const;
  Stored transposed() const;
  // One of `count` matrices that are stacked by rows. Each has blocks of its own.
  Stored member(int64_t index, int64_t count) const;

  // The values in float32, for FP8 exactly code times scale. A float32 tensor is returned as it is, not copied.
  Tensor to_float32() const;
};

// The shape of a matrix's scales.
Shape block_counts(at::IntArrayRef shape, std::array<int64_t, 2> block);

// The least scales, or the least powers of two, under which FP8 codes reach their blocks' largest magnitudes.
Tensor scales_for(const Tensor& peaks, bool powers_of_two = false);

// A float32 matrix as FP8 (e4m3) blocks, each scaled to use the codes' whole range.
Stored quantize(const Tensor& matrix, std::array<int64_t, 2> block);

}  // namespace gloam
