// The arithmetic that both attention kernels share: a block of query vectors against keys taken a chunk at a time.
//
// In flash attention the vectors are 64 queries of one head. In sparse attention they are all heads of one query,
// which share its selected keys. Scores are kept as [keys, vectors], so that keys are the left operand of their
// matmul, which reads gathered rows where they lie.
#pragma once

#include <initializer_list>
#include <span>

#include "kernels/cpu/tiles.h"

namespace gloam::kernels {

// A chunk of 576-wide latents stays in the L2 cache from its scores to its weighted sum.
inline constexpr int64_t kChunkKeys = 48;

// Float32 keys and values, a padded row for each token. Over the latent, the value is the start of the key.
struct KeyLayout {
  int64_t key_width;
  int64_t value_offset;
  int64_t value_width;

  int64_t stride() const { return padded_stride(std::max(key_width, value_offset + value_width)); }
};

// Some rows of a table of keys, or of their gradients.
template <typename Float>
struct KeyRowsOf {
  Float* table;
  std::span<const int32_t> rows;
};
using KeyRows = KeyRowsOf<const float>;
using KeyGradientRows = KeyRowsOf<float>;

// Vectors given as matrices that stand side by side, such as the latent part of a query and its RoPE part.
using Parts = std::initializer_list<Matrix>;

// A block of vectors in float32, both as rows and packed as columns.
class Vectors {
 public:
  void load(Parts parts, float scale = 1);

  int64_t count() const { return count_; }
  int64_t padded_count() const { return round_up(count_, kPadding); }
  InRows rows() const { return {rows_.data(), stride_}; }
  Panels pack_columns(Scratch& storage) const;

 private:
  Scratch rows_;
  int64_t count_ = 0;
  int64_t width_ = 0;
  int64_t stride_ = 0;
};

class AttentionForward {
 public:
  void begin(KeyLayout layout, Parts queries, float scale);
  // With `visible`, vector v sees key k only if bit v of visible[k] is set.
  void attend(KeyRows keys, const uint64_t* visible = nullptr);
  // A vector that saw no key gives zeros. `statistics` is [vectors, 2]: the log of the sum, and the peak.
  void finish(const Matrix& out, const Matrix& statistics);

 private:
  KeyLayout layout_{};
  Vectors queries_;
  Panels query_columns_{};
  Scratch packed_queries_, scores_, sums_, peaks_, totals_, decay_;
};

// What the keys' gradients need of a block: its scaled queries and the gradient of its output.
struct BlockInputs {
  Vectors queries;
  Vectors out_gradient;
};

// Two [keys, padded vectors] arrays.
struct ChunkGradients {
  float* probabilities;
  float* score_gradients;
};

class AttentionBackward {
 public:
  // Fills `inputs`, which must outlive the calls that follow.
  void begin(KeyLayout layout, Parts queries, float scale, const Matrix& out, const Matrix& out_gradient,
             const Matrix& statistics, BlockInputs& inputs);
  // Fills `chunk`, for `add_to_queries` and `add_key_gradients`.
  void weigh(KeyRows keys, ChunkGradients chunk, const uint64_t* visible = nullptr);
  void add_to_queries(KeyRows keys, ChunkGradients chunk);
  void finish(Parts query_gradients);

 private:
  KeyLayout layout_{};
  float scale_ = 1;
  const BlockInputs* inputs_ = nullptr;
  Panels query_columns_{}, gradient_columns_{};
  Scratch packed_queries_, packed_gradient_, out_, log_sums_, deltas_, sums_;
};

void add_key_gradients(KeyLayout layout, const BlockInputs& inputs, ChunkGradients chunk, KeyGradientRows keys);

}  // namespace gloam::kernels
