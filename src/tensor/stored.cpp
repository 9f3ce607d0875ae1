#include "tensor/stored.h"

#include <limits>

namespace gloam {
namespace {

constexpr double kLargestCode = 448;

// A scale for every element of `matrix`.
Tensor spread_scales(const Stored& matrix) {
  Tensor scales = matrix.scales;
  for (const int64_t dimension : {1, 0}) {  // so that the large selection copies whole rows
    const Tensor positions = at::arange(matrix.values.size(dimension), scales.options().dtype(at::kLong));
    scales = scales.index_select(
        dimension, (positions + matrix.origin.at(dimension)).floor_divide(matrix.encoding.block.at(dimension)));
  }
  return scales;
}

}  // namespace

Stored Stored::float8_blocks(Tensor codes, Tensor scales, std::array<int64_t, 2> block) {
  Stored matrix(std::move(codes));
  matrix.encoding = {Encoding::kFloat8Blocks, block};
  matrix.scales = std::move(scales);
  return matrix;
}

std::vector<Tensor Stored::*> Stored::side_tensors() const {
  if (is_plain()) return {};
  return {&Stored::scales};
}

Stored Stored::slice(int64_t dimension, Range range) const {
  Stored part = *this;
  part.values = slice_of(values, dimension, range);
  if (!is_plain()) part.origin.at(dimension) += range.begin;
  return part;
}

Stored Stored::transposed() const {
  Stored turned(values.t());
  for (const auto side : side_tensors()) turned.*side = (this->*side).t();
  turned.encoding = {encoding.scheme, {encoding.block[1], encoding.block[0]}};
  turned.origin = {origin[1], origin[0]};
  return turned;
}

Stored Stored::member(int64_t index, int64_t count) const {
  Stored one = *this;
  one.values = rows_of(values, share(values.size(0), count, index));
  for (const auto side : side_tensors()) one.*side = rows_of(this->*side, share((this->*side).size(0), count, index));
  return one;
}

Stored Stored::to(at::Device device) const {
  Stored moved = *this;
  moved.values = values.to(device);
  for (const auto side : side_tensors()) moved.*side = (this->*side).to(device);
  return moved;
}

Tensor Stored::to_float32() const {
  Tensor widened = values.to(at::kFloat);
  if (is_plain()) return widened;
  return widened.mul_(widened.is_contiguous() ? spread_scales(*this) : spread_scales(transposed()).t());
}

Shape block_counts(at::IntArrayRef shape, std::array<int64_t, 2> block) {
  return {ceil_div(shape[0], block[0]), ceil_div(shape[1], block[1])};
}

Tensor scales_for(const Tensor& peaks, bool powers_of_two) {
  const Tensor least = at::where(peaks > 0, (peaks / kLargestCode).clamp_min(std::numeric_limits<float>::min()), 1.0);
  return powers_of_two ? least.to(at::kDouble).log2().ceil().exp2().to(at::kFloat) : least;
}

Stored quantize(const Tensor& matrix, std::array<int64_t, 2> block) {
  const Tensor peaks = at::max_pool2d(matrix.abs().unsqueeze(0), block, block, 0, 1, /*ceil_mode=*/true).squeeze(0);
  Stored result = Stored::float8_blocks(matrix, scales_for(peaks), block);
  result.values = (matrix / spread_scales(result)).clamp_(-kLargestCode, kLargestCode).to(at::kFloat8_e4m3fn);
  return result;
}

}  // namespace gloam
