// FP8 (e4m3) blocks and 4-bit codes to bfloat16: each value is computed in float32, and rounded once.
#pragma once

#include "kernels/cuda/problem.h"
#include "kernels/nibbles.h"

namespace gloam::kernels::cuda {

struct Dequantize {
  static constexpr std::string_view kName = "FP8 dequantisation";
  RowsOf<const uint8_t> codes;
  int32_t rows = 0;
  int32_t columns = 0;
  const float* scales = nullptr;
  ScaleAxis row_blocks;
  ScaleAxis column_blocks;
  RowsOf<BFloat16> out;

  // All of the above is of the first matrix of a stack. Matrix `chosen[i]` of it becomes matrix i of the output.
  int32_t matrices = 1;
  const int32_t* chosen = nullptr;  // null for the first alone
  int64_t codes_spacing = 0;
  int64_t scales_spacing = 0;
  int64_t out_spacing = 0;
};

struct DecodeNibbles {
  static constexpr std::string_view kName = "4-bit dequantisation";
  Nibbles matrix;
  int32_t rows = 0;
  int32_t columns = 0;
  RowsOf<BFloat16> out;

  // As above. The outer scales of a stack are neighbours.
  int32_t matrices = 1;
  const int32_t* chosen = nullptr;
  int64_t words_spacing = 0;
  int64_t scales_spacing = 0;
  int64_t zeros_spacing = 0;
  int64_t groups_spacing = 0;
  int64_t out_spacing = 0;
};

}  // namespace gloam::kernels::cuda
