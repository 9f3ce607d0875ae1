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

Tensor shifts_of(uint32_t order, at::Device device) {
  std::vector<int64_t> shifts(kernels::kCodesInWord);
  for (size_t code = 0; code < shifts.size(); ++code) shifts[code] = 4 * int64_t{(order >> (4 * code)) & 15U};
  return index_tensor(shifts, device, at::kInt);
}

// Eight times as long along `axis`.
Tensor unpacked(const Tensor& words, int64_t axis, uint32_t order) {
  const Tensor shifts = shifts_of(order, words.device());
  return at::bitwise_right_shift(words.unsqueeze(axis + 1), axis == 0 ? shifts.unsqueeze(1) : shifts)
      .bitwise_and_(15)
      .flatten(axis, axis + 1);
}

// The next two are of a matrix that is not turned.
Tensor codes_of(const Stored& matrix) {
  const kernels::NibbleFormat& format = matrix.encoding.nibbles;
  const int64_t axis = format.packs_outputs ? 0 : 1;
  return unpacked(matrix.values, axis, format.packs_outputs ? format.order : kernels::kInOrder)
      .narrow(axis, matrix.origin.at(axis) % kernels::kCodesInWord, matrix.extent.at(axis));
}

Tensor decode_nibbles(const Stored& matrix) {
  const kernels::NibbleFormat& format = matrix.encoding.nibbles;
  const Range rows = Range{0, matrix.extent[0]}.shifted(matrix.origin[0]);
  const Range columns = Range{0, matrix.extent[1]}.shifted(matrix.origin[1]);
  const Tensor groups =
      matrix.groups.defined()
          ? rows_of(matrix.groups[0], columns)
          : at::arange(columns.begin, columns.end, matrix.values.options()).floor_divide(matrix.encoding.block[1]);
  Tensor scales = rows_of(matrix.scales, rows).to(at::kFloat);
  if (matrix.scales.scalar_type() == at::kByte) scales = (scales - 127).exp2();
  if (matrix.outer.defined()) scales = format.divides ? scales / matrix.outer : scales * matrix.outer;

  const Tensor codes = codes_of(matrix);
  Tensor values = codes.to(at::kFloat);
  if (format.floats) {
    const Tensor sizes = at::tensor({0.0F, 0.5F, 1.0F, 1.5F, 2.0F, 3.0F, 4.0F, 6.0F});
    values = at::cat({sizes, -sizes}).to(codes.device()).index_select(0, codes.flatten()).view(codes.sizes());
  } else if (matrix.zeros.defined()) {
    const Tensor words = (matrix.zeros.to(at::kLong) + int64_t{format.zero_bias}).to(at::kInt);
    values -= rows_of(unpacked(words, 0, format.order), rows).index_select(1, groups);
  } else {
    values -= 8;
  }
  return (values * scales.index_select(1, groups)).contiguous();
}

}  // namespace

Tensor pack_nibbles(const Tensor& codes) {
  const Tensor eights = codes.unflatten(1, {codes.size(1) / kernels::kCodesInWord, kernels::kCodesInWord});
  return at::bitwise_left_shift(eights, shifts_of(kernels::kInOrder, codes.device()))
      .sum(2, false, at::kInt)
      .contiguous();
}

Stored Stored::nibbles(Tensor words, Tensor scales, int64_t group_size, kernels::NibbleFormat format) {
  Stored matrix(std::move(words));
  matrix.encoding = {Encoding::kNibbles, {1, group_size}, format};
  matrix.scales = std::move(scales);
  matrix.extent = {matrix.values.size(0), matrix.values.size(1)};
  matrix.extent.at(format.packs_outputs ? 0 : 1) *= kernels::kCodesInWord;
  return matrix;
}

Stored Stored::with_words_in_rows() const {
  Stored copy = *this;
  copy.values = encoding.nibbles.packs_outputs ? pack_nibbles(codes_of(*this)) : values.contiguous();
  copy.encoding.nibbles.packs_outputs = false;
  return copy;
}

Stored Stored::float8_blocks(Tensor codes, Tensor scales, std::array<int64_t, 2> block) {
  Stored matrix(std::move(codes));
  matrix.encoding = {Encoding::kFloat8Blocks, block};
  matrix.scales = std::move(scales);
  return matrix;
}

std::vector<Tensor Stored::*> Stored::side_tensors() const {
  std::vector<Tensor Stored::*> sides;
  for (const auto side : {&Stored::scales, &Stored::zeros, &Stored::groups, &Stored::outer}) {
    if ((this->*side).defined()) sides.push_back(side);
  }
  return sides;
}

std::vector<Tensor Stored::*> Stored::bulk_tensors() const {
  std::vector<Tensor Stored::*> bulk{&Stored::values};
  if (has_nibbles()) bulk.push_back(&Stored::scales);
  if (zeros.defined()) bulk.push_back(&Stored::zeros);
  return bulk;
}

Stored Stored::slice(int64_t dimension, Range range) const {
  Stored part = *this;
  const int64_t axis = turned ? 1 - dimension : dimension;
  if (!is_plain()) part.origin.at(axis) += range.begin;
  if (has_nibbles()) part.extent.at(dimension) = range.size();
  if (has_nibbles() && axis == (encoding.nibbles.packs_outputs ? 0 : 1)) {
    const Range codes = range.shifted(origin.at(axis) % kernels::kCodesInWord);
    range = {codes.begin / kernels::kCodesInWord, ceil_div(codes.end, kernels::kCodesInWord)};
  }
  part.values = slice_of(values, axis, range);
  return part;
}

Stored Stored::transposed() const {
  Stored other = *this;
  if (has_nibbles()) {
    other.turned = !turned;
    other.extent = {extent[1], extent[0]};
    return other;
  }
  other.values = values.t();
  if (scales.defined()) other.scales = scales.t();
  other.encoding.block = {encoding.block[1], encoding.block[0]};
  other.origin = {origin[1], origin[0]};
  return other;
}

Stored Stored::member(int64_t index, int64_t count) const {
  Stored one = *this;
  one.extent[0] /= count;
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
  if (has_nibbles()) return turned ? decode_nibbles(transposed()).t() : decode_nibbles(*this);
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
