// One chunk of a recurrence, as matmuls. With S the state before the chunk, and D(a, b) the decay of the tokens
// after a up to and including b:
//
//   reads   = [q * D(start, t); k * D(start, t)] S             what queries and keys find in the old state
//   pairs   = [q_t . (k_s * D(s, t)); k_t . (k_s * D(s, t))]   and in what earlier tokens of the chunk wrote
//   u_t     = beta_t * (v_t - the key's read - sum over s < t of its pair with s * u_s)
//   out     = the queries' reads + their pairs times u
//   S       = D(start, end) * S + (k * D(t, end))' u
#pragma once

#include "kernels/cpu/recurrence.h"
#include "kernels/cpu/tiles.h"

namespace gloam::kernels {

// Longer chunks spend more on pairs, and shorter ones more on passes over the state.
inline constexpr int64_t kChunkTokens = 32;

// States are float32 [key width, padded_stride(value width)].
class RecurrenceChunk {
 public:
  // Loads some tokens of one head. The calls that follow fetch the `later` ones.
  void load(const RecurrenceInputs& inputs, int64_t head, Range tokens, Range later);
  // Has them fetch this too.
  void fetch(const Matrix& rows) { ahead_.add(rows); }
  // Finds the pairs, which `retreat` needs.
  void pair();
  // Finds them and solves for u, which all else needs.
  void solve(const float* state);
  // Stores what `solve` found, in `solution_size` floats, from which `recall` can stand in for it.
  void keep(float* solution) const;
  void recall(const float* state, const float* solution);
  static int64_t solution_size(int64_t value_width);

  void write_output(const Matrix& out);
  // From the state that was solved with, which it may overwrite.
  void advance(float* state);

  // Takes `state_gradient` from after the chunk to before it.
  void retreat(const Matrix& out_gradient, float* state_gradient);
  // The same, and writes the gradients of the loaded tokens.
  void backward(const Matrix& out_gradient, float* state_gradient, const RecurrenceInputs& gradients);

 private:
  // Float32 rows of a fixed stride.
  class Rows {
   public:
    void shape(int64_t rows, int64_t width) {
      stride_ = padded_stride(width);
      storage_.reserve(rows * stride_);
    }
    float* operator[](int64_t row) const { return storage_.data() + row * stride_; }
    int64_t stride() const { return stride_; }
    InRows from(int64_t row = 0) const { return {(*this)[row], stride_}; }
    InRows transposed() const { return {(*this)[0], 1, stride_}; }
    OutRows into(int64_t row = 0) const { return {(*this)[row], stride_}; }

   private:
    Scratch storage_;
    int64_t stride_ = 0;
  };

  void load_decays(const Matrix& log_decays);
  void solve_backward(const Matrix& out_gradient, const float* state_gradient, float* beta_gradients);
  void add_reads_to(float* state_gradient);
  void multiply(const InRows& left, const Panels& right, const OutRows& out, Extent extent, Write write) {
    multiply_tiles(left, right, out, extent, write, &ahead_);
  }
  void write_key_gradients(const float* end_decay_gradient, const RecurrenceInputs& gradients);
  void decay_state(const float* state, float* decayed) const;
  ChunkPairs pairs_view(const Rows& pairs) const;
  Matrix own(const Heads& tensor) const { return tensor.head(head_).row_block(tokens_); }

  int64_t head_ = 0;
  Range tokens_;
  int64_t count_ = 0;
  int64_t readers_ = 0;  // rows that read the state: the queries, and under the delta rule the keys too
  int64_t key_width_ = 0;
  int64_t value_width_ = 0;
  const float* state_ = nullptr;
  Matrix values_;
  Lookahead ahead_;

  // Where two kinds of row are stacked, the queries' come first and the keys' from row `count_`.
  Rows plain_, from_start_, to_end_;              // stacked q and k; both times D(start, t); k * D(t, end)
  Rows decays_, since_start_, until_end_;         // exp(g), D(start, t), D(t, end)
  Rows pairs_, reads_, errors_, writes_, betas_;  // `writes_` is u, and `errors_` is u before its beta
  Rows read_gradients_, write_gradients_, pair_gradients_, plain_gradients_, to_end_gradients_, earlier_gradients_;
  Scratch packed_, spare_;
};

}  // namespace gloam::kernels
