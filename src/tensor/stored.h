// A tensor as it is stored: plainly, or as codes and the tensors that decode them.
#pragma once

#include <array>

#include "tensor/tensor.h"

namespace gloam {

// How values are stored. Only the code that decodes or writes a scheme asks which one it is.
struct Encoding {
  enum Scheme : uint8_t { kPlain, kFloat8Blocks };

  Scheme scheme = kPlain;
  std::array<int64_t, 2> block{1, 1};  // the extent of the values that share a scale

  bool operator==(const Encoding&) const = default;
};

struct Stored {
  Tensor values;  // or their codes
  Encoding encoding{};
  Tensor scales{};                  // [row blocks, column blocks], float32
  std::array<int64_t, 2> origin{};  // where `values` starts, counted from the corner of the first block

  Stored() = default;
  Stored(Tensor plain) : values(std::move(plain)) {}  // NOLINT(*-explicit-*): a plain tensor is the common case

  static Stored float8_blocks(Tensor codes, Tensor scales, std::array<int64_t, 2> block);

  bool is_plain() const { return encoding.scheme == Encoding::kPlain; }

  // Of the tensor that it stands for.
  at::IntArrayRef shape() const { return values.sizes(); }

  // The members beside `values` that its encoding uses. They move with the codes, and are stacked by rows as those are.
  std::vector<Tensor Stored::*> side_tensors() const;

  // Views. They may cut through blocks.
  Stored slice(int64_t dimension, Range range) const;
  Stored transposed() const;
  // One of `count` matrices that are stacked by rows. Each has blocks of its own.
  Stored member(int64_t index, int64_t count) const;

  Stored to(at::Device device) const;

  // The decoded values: for FP8, exactly code times scale. A float32 tensor is returned as it is, not copied.
  Tensor to_float32() const;
};

// The shape of a matrix's scales.
Shape block_counts(at::IntArrayRef shape, std::array<int64_t, 2> block);

// The least scales, or the least powers of two, under which FP8 codes reach their blocks' largest magnitudes.
Tensor scales_for(const Tensor& peaks, bool powers_of_two = false);

// A float32 matrix as FP8 (e4m3) blocks, each scaled to use the codes' whole range.
Stored quantize(const Tensor& matrix, std::array<int64_t, 2> block);

}  // namespace gloam
