// The arithmetic that all attention kernels share: a block of query vectors against keys taken a chunk at a time.
//
// In flash attention the vectors are 64 queries of one head. In sparse attention they are all heads of one query,
// which share its selected keys. Scores are kept as [keys, vectors], so that keys are the left operand of their
// matmul, which reads gathered rows where they lie.
#pragma once

#include <initializer_list>
#include <span>

#include "kernels/cpu/tiles.h"

namespace gloam::kernels {

// Two chunks of 576-wide latents stay in the L2 cache: one from its scores to its weighted sum, and the next.
inline constexpr int64_t kChunkKeys = 72;

// A table of keys and values, with a padded row for each token. Over the latent, the value is the start of the key.
struct KeyLayout {
  int64_t key_width;
  int64_t value_offset;
  int64_t value_width;
  // Whether the table holds bfloat16, two to a word, and all other operands are rounded to that. Sums stay float32.
  bool paired = false;

  // Paired if that may be, and if the processor and the widths allow it. The values start at the next whole vector.
  static KeyLayout of(int64_t key_width, int64_t value_offset, int64_t value_width, bool may_round);

  int64_t width() const { return std::max(key_width, value_offset + value_width); }
  int64_t words(int64_t elements) const { return paired ? ceil_div(elements, 2) : elements; }
  int64_t stride() const { return padded_stride(words(width())); }
  int64_t gradient_stride() const { return padded_stride(width()); }  // which are float32

  // Copies keys, or with the values' offset values, into rows of the table.
  void fill(const Matrix& from, float* row, int64_t offset) const;
};

// Some rows of a table of keys, or of their gradients.
template <typename Float>
struct KeyRowsOf {
  Float* table;
  std::span<const int32_t> rows;

  KeyRowsOf part(Range slots) const { return {table, rows.subspan(slots.begin, slots.size())}; }
  // The chunk that starts at this slot. It is empty past the end.
  KeyRowsOf chunk(int64_t slot) const {
    return part({std::min(slot, std::ssize(rows)), std::min(slot + kChunkKeys, std::ssize(rows))});
  }
  void add_to(Lookahead& ahead, int64_t stride, int64_t words) const {
    for (const int32_t row : rows) ahead.add(table + row * stride, words * int64_t{sizeof(float)});
  }
};
using KeyRows = KeyRowsOf<const float>;
using KeyGradientRows = KeyRowsOf<float>;

struct KeyChunk {
  KeyRows keys;
  const uint64_t* visible = nullptr;  // if given, vector v sees key k only if bit v of visible[k] is set
  // [keys, padded vectors], if given: where the forward pass leaves the scores, which the backward pass then reads.
  float* scores = nullptr;
};

// Vectors given as matrices that stand side by side, such as the latent part of a query and its RoPE part.
using Parts = std::initializer_list<Matrix>;

// What both passes do with a block's vectors.
class AttentionBlock {
 public:
  // What the next calls are to fetch.
  Lookahead& ahead() { return ahead_; }

 protected:
  void begin(KeyLayout layout, int64_t vectors, float scale);
  // Copies vectors into rows of the table's type and stride, with zeros after them.
  void load(Parts parts, float* rows) const;
  Panels pack_columns(float* rows, int64_t width, Scratch& storage) const;
  // The keys' columns from `offset` on, times the vectors.
  void multiply(KeyRows keys, int64_t offset, int64_t width, const Panels& vectors, Scores products);
  void score(const KeyChunk& chunk, const Panels& queries, Scores scores);
  // sums [vectors, width] += the weights, transposed, times the keys' columns from `offset` on
  void add_weighted(KeyRows keys, int64_t offset, int64_t width, Scores weights, float* sums);

  const KeyLayout& layout() const { return layout_; }
  int64_t vectors() const { return vectors_; }
  int64_t padded() const { return round_up(vectors_, kPadding); }
  float scale() const { return scale_; }

 private:
  KeyLayout layout_{};
  int64_t vectors_ = 0;
  float scale_ = 1;
  Lookahead ahead_;
  Scratch paired_weights_;
};

class AttentionForward : public AttentionBlock {
 public:
  void begin(KeyLayout layout, Parts queries, float scale);
  void attend(const KeyChunk& chunk);
  // A vector that saw no key gives zeros. `statistics` is [vectors, 2]: the log of the sum, and the peak.
  void finish(const Matrix& out, const Matrix& statistics);

 private:
  Panels query_columns_{};
  Scratch rows_, packed_queries_, weights_, sums_, peaks_, totals_, decay_;
};

// The keys' gradients are the score gradients times the queries, and the values' are the probabilities times the
// output's gradient. This holds the factors of both for a block, stacked along the depth.
class KeyFactors {
 public:
  // Adds the gradients of the keys that `AttentionBackward::weigh` put at `slot` and after it.
  void add_to(KeyGradientRows keys, int64_t slot, Lookahead* ahead = nullptr) const;
  void add_vectors_to(Lookahead& ahead) const;

 private:
  friend class AttentionBackward;

  float* weights(int64_t slot) const { return weights_.data() + slot * 2 * depth_; }

  KeyLayout layout_{};
  int64_t depth_ = 0;  // of each of the two products, in words
  Panels vectors_{};   // [2 * depth, width]
  Scratch packed_;
  Scratch weights_;  // [slots, 2 * depth]
};

class AttentionBackward : public AttentionBlock {
 public:
  struct Results {
    Matrix out;
    Matrix out_gradient;
    Matrix statistics;
  };

  // `factors` gets room for so many keys, and must outlive the calls that follow.
  void begin(KeyLayout layout, Parts queries, float scale, const Results& results, KeyFactors& factors, int64_t slots);
  // Finds the chunk's score gradients, and puts its keys' factors at `slot`.
  void weigh(const KeyChunk& chunk, int64_t slot);
  // For the chunk that was weighed last.
  void add_to_queries(KeyRows keys);
  void finish(Parts query_gradients);

 private:
  KeyFactors* factors_ = nullptr;
  Panels query_columns_{}, gradient_columns_{};
  Scratch rows_, packed_queries_, packed_gradient_, out_, out_gradient_, log_sums_, deltas_, sums_;
  Scratch probabilities_, score_gradients_;
  bool has_query_columns_ = false;
};

}  // namespace gloam::kernels
