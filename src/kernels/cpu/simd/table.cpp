// One instruction set's table. The build compiles this file once for each, with its flags and these macros:
// GLOAM_TABLE, GLOAM_TABLE_NAME, GLOAM_LANES and GLOAM_REGISTERS.
#include "kernels/cpu/simd.h"
#include "kernels/cpu/simd/copies.h"
#include "kernels/cpu/simd/nibbles.h"
#include "kernels/cpu/simd/pairs.h"
#include "kernels/cpu/simd/rows.h"
#include "kernels/cpu/simd/softmax.h"
#include "kernels/cpu/simd/strip.h"
#if GLOAM_LANES == 16
#include "kernels/cpu/simd/folded_strip.h"
#endif
#ifdef __AVX512BF16__
#include "kernels/cpu/simd/zipped_strip.h"
#endif

namespace gloam::kernels {

extern constinit const Simd GLOAM_TABLE = {
    .name = GLOAM_TABLE_NAME,
    .panel_width = kPanelWidth,
#if GLOAM_LANES == 16
    .tiles = {multiply_strip<SingleFloats>, multiply_strip<SingleFloats, true>, multiply_folded_strip<SingleFloats>},
#else
    .tiles = {multiply_strip<SingleFloats>, multiply_strip<SingleFloats, true>, nullptr},
#endif
#ifdef __AVX512BF16__
    .paired_tiles = {multiply_strip<BFloat16Pairs>, add_zipped_strip, multiply_folded_strip<BFloat16Pairs>},
#else
    .paired_tiles = {},
#endif
#if GLOAM_LANES == 16
    .fold_panel = fold_panel,
#else
    .fold_panel = nullptr,
#endif
    .copy_float32 = copy_float32,
    .copy_to_panels = copy_to_panels,
    .transpose_float32 = transpose_float32,
    .pair_bfloat16_rows = pair_bfloat16_rows,
    .widen_bfloat16 = widen_bfloat16,
    .widen_float16 = widen_float16,
    .widen_float8 = widen_float8,
    .round_to_bfloat16 = round_to_bfloat16,
    .float8_to_bfloat16 = float8_to_bfloat16,
    .round_to_float8 = round_to_float8,
    .largest_magnitude = largest_magnitude,
    .unpack_nibbles = unpack_nibbles,
    .pick_nibbles = pick_nibbles,
    .scale_each = scale_each,
    .scale_groups = scale_groups,
    .scale_scores = scale_scores,
    .softmax_step = softmax_step,
    .softmax_gradient = softmax_gradient,
    .scale_rows = scale_rows,
    .dot = dot,
    .dots = dots,
    .log_sum_exp = log_sum_exp,
    .exp_shifted = exp_shifted,
    .weighted_relu_sum = weighted_relu_sum,
    .swiglu = swiglu,
    .swiglu_gradient = swiglu_gradient,
    .gate = gate,
    .gate_gradient = gate_gradient,
    .rms_norm = rms_norm,
    .rms_norm_gradient = rms_norm_gradient,
    .filter_row = filter_row,
    .filter_row_gradient = filter_row_gradient,
    .mix_rows = mix_rows,
    .multiply_add = multiply_add,
    .decayed_pairs = decayed_pairs,
    .decayed_pairs_gradient = decayed_pairs_gradient,
    .advance_state = advance_state,
};

}  // namespace gloam::kernels
