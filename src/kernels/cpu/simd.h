// The innermost loops, compiled once for each instruction set and chosen at run time. Blocking and threading live in
// ordinary code that calls through this table, so only cpu/simd/ is built with special flags.
#pragma once

#include <cstdint>

namespace gloam::kernels {

// Buffers that a loop reads in whole vectors are padded to this many floats, the widest vector of any instruction set.
inline constexpr int64_t kPadding = 16;

// Six rows of sums leave registers for one row of the right operand on every instruction set.
inline constexpr int64_t kStripRows = 6;

// A folded panel has room for a multiple of so many steps of the depth.
inline constexpr int64_t kFoldedSteps = 4;

// Gathered rows of bfloat16 are read so many columns at a time.
inline constexpr int64_t kZippedColumns = 2 * kPadding;

// A single stream of reads gets little more than half of a core's memory bandwidth.
inline constexpr int64_t kDotRows = 4;

// The right operand of a matmul, [depth, columns]. Element (k, j) is at
//   data[row(k) * row_stride + j / panel_width * panel_stride + j % panel_width], with row(k) = rows ? rows[k] : k.
// Every row is readable up to a multiple of kPadding columns.
//
// Paired rows that are gathered are plain bfloat16, of which each step takes the next two, and are readable up to a
// multiple of kZippedColumns. The left operand must then be transposed, and the sums added in place.
struct Panels {
  const float* data;
  int64_t row_stride;
  int64_t panel_stride;
  const int32_t* rows;
  bool paired = false;  // as bfloat16_pairs.h describes. The left operand must then be so too.
  bool folded = false;  // as simd/folded_strip.h describes. The left operand's step must then be 1.
};

// Memory that later work will read, in pieces of kPieceBytes. A tile fetches one for every few of its steps, so that
// the wait for memory passes during its arithmetic.
inline constexpr int64_t kLineBytes = 64;
inline constexpr int64_t kPieceBytes = 4 * kLineBytes;
struct Pieces {
  const uintptr_t* next = nullptr;
  const uintptr_t* end = nullptr;
};

// A few rows of a matmul: out[i][j] = addends[i][j] + sum over k of left[i][k * left_step] * right(k, j).
// Rows are given by address, so that gathered and scattered ones need no copy. Unless the left operand's step is 1, it
// is a transposed matrix, and left[i] = left[0] + i.
struct Strip {
  int64_t rows;
  int64_t depth;
  int64_t columns;
  const float* left[kStripRows];  // NOLINT(*-c-arrays): see simd/vector.h on why there is no std::array
  int64_t left_step;
  Panels right;
  float* out[kStripRows];            // NOLINT(*-c-arrays)
  const float* addends[kStripRows];  // NOLINT(*-c-arrays)
  bool has_addends;
  Pieces* ahead;  // which it uses up
};

// Rows of `columns` contiguous elements, copied with a change of type or of layout.
struct Copy {
  const void* from;
  int64_t from_stride;
  void* to;
  int64_t to_stride;
  int64_t rows;
  int64_t columns;
};

// Words of eight 4-bit codes, to each of which `bias` is added first.
struct NibbleWords {
  const uint32_t* words;
  int64_t count;
  uint32_t bias;
  float* to;
};

// values = (values - zeros) * scales
struct Scaling {
  float* values;
  int64_t count;
  const float* zeros;
  const float* scales;
};

// [keys, width] attention scores, with a column for each query or head. The width is a multiple of kPadding.
struct Scores {
  float* data;
  int64_t keys;
  int64_t width;
};

// Arrays like the scores, and for each column the log of its denominator and the weighted mean of its gradients.
struct SoftmaxGradient {
  Scores scores;  // scaled
  float scale;
  float* probabilities;  // written, perhaps over the scores
  float* gradients;      // of the probabilities, and then of the scores before their scaling
  const float* log_sums;
  const float* deltas;
};

// factor * silu(min(gate, limit)) * clamp(up, -limit, limit)
struct GatedRow {
  const float* gate;
  const float* up;
  float factor;
  float limit;
  int64_t count;
};

// factor * sigmoid((x + offsets) * rates) * values. All but `x` may be null, and are then left out.
struct GateRow {
  const float* x;
  const float* offsets;
  const float* rates;
  const float* values;
  float factor;
  int64_t count;
};

// out[i] = sum over j of weights[i * weight_stride + j * weight_step] * rows[j]
struct Mixture {
  const float* const* rows;
  int64_t row_count;
  int64_t width;
  const float* weights;
  int64_t weight_stride;
  int64_t weight_step;
  float* out;
  int64_t out_stride;
  int64_t out_count;
};

// silu(bias + sum over the taps of filter * x), channel by channel
struct Tap {
  const float* x;
  const float* filter;
  float* x_gradient;  // which is added to
};
struct FilteredRow {
  const Tap* taps;
  int64_t tap_count;
  const float* bias;
  int64_t count;
  int64_t ahead;  // the distance to the next token's rows, which are fetched meanwhile
};

// x * weight / sqrt(mean(x * x) + epsilon)
struct NormedRow {
  const float* x;
  const float* weight;
  float epsilon;
  int64_t count;
};

// A chunk's rows, [tokens, width], and [tokens, tokens] arrays whose entry (t, s) is row t of the queries, or of the
// keys, dotted with key s under the decays of tokens s + 1 to t.
struct ChunkPairs {
  const float* queries;
  const float* keys;
  const float* decays;
  int64_t tokens;
  int64_t width;
  int64_t stride;
  float* query_pairs;
  float* key_pairs;
  int64_t pair_stride;
};

// One token of one head of a recurrence: see cpu/recurrence.h.
struct StateStep {
  float* state;  // [key width, value width]
  int64_t stride;
  int64_t key_width;
  int64_t value_width;
  const float* query;
  const float* key;
  const float* decays;  // [key width]
  const float* beta;    // null without the delta rule
  float* value;         // which it overwrites
  float* out;
};

struct Tiles {
  void (*multiply_strip)(const Strip&);
  void (*multiply_gathered_strip)(const Strip&);
  void (*multiply_folded_strip)(const Strip&);
};

struct Simd {
  const char* name;
  int64_t panel_width;
  Tiles tiles;
  Tiles paired_tiles;  // null without bfloat16 instructions
  // Folds a packed panel of kPadding columns in place. It is null where such a panel fills the usual tile.
  void (*fold_panel)(float* panel, int64_t depth);

  void (*copy_float32)(const Copy&);
  // Each `panel_width` columns go `panel_stride` further on than those before.
  void (*copy_to_panels)(const Copy&, int64_t panel_stride);
  void (*transpose_float32)(const Copy&);
  // Rows 2i and 2i + 1 of bfloat16 become the low and high halves of row i of words. An odd last row pairs with zeros.
  void (*pair_bfloat16_rows)(const Copy&);
  void (*widen_bfloat16)(const Copy&);
  void (*widen_float16)(const Copy&);
  void (*widen_float8)(const Copy&, float scale);
  void (*round_to_bfloat16)(const Copy&);
  void (*float8_to_bfloat16)(const Copy&, float scale);
  void (*round_to_float8)(const Copy&, float scale);
  // Of the float32 values that would be copied. NaN counts as the largest.
  float (*largest_magnitude)(const Copy&);

  // All eight codes of each word, as integers or as E2M1. Nibble i of `order` is the place of the i-th.
  void (*unpack_nibbles)(const NibbleWords&, uint32_t order, bool floats);
  // One code of each word, as an integer.
  void (*pick_nibbles)(const NibbleWords&, uint32_t place);
  void (*scale_each)(const Scaling&);
  // With a zero and a scale for each group of `size` values, of which the first lacks its first `skipped`.
  void (*scale_groups)(const Scaling&, int64_t size, int64_t skipped);

  // Scales the scores. With `visible`, score (key, column) becomes -inf unless bit `column` of visible[key] is set.
  void (*scale_scores)(Scores, float scale, const uint64_t* visible);
  // One step of the online softmax. `weights` are the scores' under the new peaks, and may lie over them. `decay` gets
  // the factor by which everything summed under the old peaks must shrink.
  void (*softmax_step)(Scores, float* weights, float* peaks, float* sums, float* decay);
  void (*softmax_gradient)(const SoftmaxGradient&);
  // Multiplies row i of the copy by factors[i].
  void (*scale_rows)(const Copy&, const float* factors);

  float (*dot)(const float* a, const float* b, int64_t count);
  // out[i] = dot(a, rows[i]) for kDotRows rows
  void (*dots)(const float* a, const float* const* rows, int64_t count, float* out);
  // `largest` may be null.
  float (*log_sum_exp)(const float* values, int64_t count, float* largest);
  // values = exp(values - shift)
  void (*exp_shifted)(float* values, int64_t count, float shift);
  // out[j] = sum over i of weights[i] * max(rows[i * stride + j], 0)
  void (*weighted_relu_sum)(const float* rows, int64_t stride, const float* weights, int64_t row_count, float* out,
                            int64_t count);
  void (*swiglu)(GatedRow, float* out);
  // Returns the gradient of the factor.
  float (*swiglu_gradient)(GatedRow, const float* out_gradient, float* gate_gradient, float* up_gradient);
  void (*gate)(GateRow, float* out);
  void (*gate_gradient)(GateRow, const float* out_gradient, float* x_gradient, float* value_gradient);
  void (*rms_norm)(NormedRow, float* out);
  // It adds to the weight's gradient, unless that is null.
  void (*rms_norm_gradient)(NormedRow, const float* out_gradient, float* x_gradient, float* weight_gradient);
  void (*filter_row)(FilteredRow, float* out);
  void (*filter_row_gradient)(FilteredRow, const float* out_gradient, float* sum_gradient);
  void (*mix_rows)(const Mixture&);
  // out = a * b + addend, element by element. The addend may be null, and `out` may be any of the three.
  void (*multiply_add)(const float* a, const float* b, const float* addend, float* out, int64_t count);

  // Fills the entries with s <= t. `scratch` has the shape of the keys.
  void (*decayed_pairs)(const ChunkPairs&, float* scratch);
  // From the gradients of the entries with s < t. It adds to the first two results, and replaces the third.
  void (*decayed_pairs_gradient)(const ChunkPairs&, float* to_queries, float* to_later_keys, float* to_earlier_keys);
  void (*advance_state)(StateStep);
};

// The name of the set that is AVX-512 with bfloat16 pairs, but gives dense matmuls to cpu/matrix_unit.h.
inline constexpr const char* kMatrixUnitSet = "brgemm";

// The fastest instruction set that the processor has, or the one that GLOAM_SIMD names.
const Simd& simd();

}  // namespace gloam::kernels
