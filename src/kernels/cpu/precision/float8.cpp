#include "kernels/cpu/precision/float8.h"

#include "kernels/cpu/simd.h"
#include "kernels/cpu/threads.h"

namespace gloam::kernels {
namespace {

// Few enough for the processor to follow each row as a stream, from one block into the next.
constexpr int64_t kRowsAtOnce = 4;

Copy copy_between(const Matrix& from, const Matrix& to, Range rows, Range columns) {
  return {from.address(rows.begin, columns.begin),
          from.row_stride,
          to.address(rows.begin, columns.begin),
          to.row_stride,
          rows.size(),
          columns.size()};
}

// Calls visit(rows, columns, the index of their scale) all over the matrix. A block belongs to one thread.
template <typename Visit>
void for_blocks(const Matrix& matrix, int64_t most_rows, const Visit& visit) {
  const std::vector<Range> bands = matrix.row_blocks.cut(matrix.rows);
  std::vector<std::pair<Range, int64_t>> columns;
  for (const Range part : matrix.column_blocks.cut(matrix.columns)) {
    columns.emplace_back(part, matrix.column_blocks.offset(part.begin));
  }
  parallel_for(std::ssize(bands), [&](int64_t band) {
    const int64_t first_scale = matrix.row_blocks.offset(bands[band].begin);
    for (const Range rows : pieces(bands[band], most_rows)) {
      for (const auto& [part, scale] : columns) visit(rows, part, first_scale + scale);
    }
  });
}

}  // namespace

void dequantize(const Matrix& codes, const Matrix& values) {
  const auto convert = values.element == Element::kFloat32 ? simd().widen_float8 : simd().float8_to_bfloat16;
  for_blocks(codes, kRowsAtOnce, [&](Range rows, Range columns, int64_t scale) {
    convert(copy_between(codes, values, rows, columns), codes.scales[scale]);
  });
}

void find_block_peaks(const Matrix& values, float* peaks) {
  const auto peak_of = simd().largest_magnitude;
  for_blocks(values, values.row_blocks.block, [&](Range rows, Range columns, int64_t scale) {
    peaks[scale] = peak_of(copy_between(values, values, rows, columns));
  });
}

void quantize(const Matrix& values, const Matrix& codes) {
  const auto convert = simd().round_to_float8;
  for_blocks(codes, kRowsAtOnce, [&](Range rows, Range columns, int64_t scale) {
    convert(copy_between(values, codes, rows, columns), codes.scales[scale]);
  });
}

}  // namespace gloam::kernels
