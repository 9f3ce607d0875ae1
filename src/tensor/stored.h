// A tensor as it is stored: plainly, or as codes and the tensors that decode them.
#pragma once

#include <array>

#include "kernels/nibbles.h"
#include "tensor/tensor.h"

namespace gloam {

// How values are stored. Only the code that decodes or writes a scheme asks which one it is.
struct Encoding {
  enum Scheme : uint8_t { kPlain, kFloat8Blocks, kNibbles };

  Scheme scheme = kPlain;
  std::array<int64_t, 2> block{1, 1};  // the extent of the values that share a scale
  kernels::NibbleFormat nibbles{};

  bool operator==(const Encoding&) const = default;
};

struct Stored {
  Tensor values;  // or their codes
  Encoding encoding{};
  Tensor scales{};  // [row blocks, column blocks]. For FP8 they are float32, and for nibbles as they were stored.
  std::array<int64_t, 2> origin{};  // where `values` starts, counted from the corner of the first block

  // For nibbles, whose `values` are int32 words: see kernels/nibbles.h. Their tensors and `origin` never turn.
  Tensor zeros{};   // [rows / 8, groups], words
  Tensor groups{};  // [1, columns], int32
  Tensor outer{};   // [1, 1], float32
  std::array<int64_t, 2> extent{};
  bool turned = false;

  Stored() = default;
  Stored(Tensor plain) : values(std::move(plain)) {}  // NOLINT(*-explicit-*): a plain tensor is the common case

  static Stored float8_blocks(Tensor codes, Tensor scales, std::array<int64_t, 2> block);
  // The other side tensors may be set afterwards.
  static Stored nibbles(Tensor words, Tensor scales, int64_t group_size, kernels::NibbleFormat format);

  bool is_plain() const { return encoding.scheme == Encoding::kPlain; }
  bool has_nibbles() const { return encoding.scheme == Encoding::kNibbles; }

  // Of the tensor that it stands for.
  at::IntArrayRef shape() const { return has_nibbles() ? at::IntArrayRef(extent) : values.sizes(); }

  // The members beside `values` that its encoding uses. They move with the codes, and are stacked by rows as those are.
  std::vector<Tensor Stored::*> side_tensors() const;
  // `values`, and the side tensors that are too large to stay on a device without them.
  std::vector<Tensor Stored::*> bulk_tensors() const;

  // Views. They may cut through blocks.
  Stored slice(int64_t dimension, Range range) const;
  Stored transposed() const;
  // One of `count` matrices that are stacked by rows. Each has blocks of its own.
  Stored member(int64_t index, int64_t count) const;

  // Nibbles with all their columns, in new words that each hold a part of one row. Such a matrix can be cut at any row.
  Stored with_words_in_rows() const;

  Stored to(at::Device device) const;

  // The decoded values: for FP8, exactly code times scale. A float32 tensor is returned as it is, not copied.
  Tensor to_float32() const;
};

// From [rows, columns] codes of 0 to 15, int32, to [rows, columns / 8] words.
Tensor pack_nibbles(const Tensor& codes);

// The shape of a matrix's scales.
Shape block_counts(at::IntArrayRef shape, std::array<int64_t, 2> block);

// The least scales, or the least powers of two, under which FP8 codes reach their blocks' largest magnitudes.
Tensor scales_for(const Tensor& peaks, bool powers_of_two = false);

// A float32 matrix as FP8 (e4m3) blocks, each scaled to use the codes' whole range.
Stored quantize(const Tensor& matrix, std::array<int64_t, 2> block);

}  // namespace gloam
