// Eight neighbouring channels in float32: what one thread takes at a time in the kernels that memory limits.
#pragma once

#include "kernels/cuda/rowwise/problems.h"
#include "kernels/cuda/values.h"

namespace gloam::kernels::cuda {

struct Octet {
  float values[kOctet];

  GLOAM_DEVICE float& operator[](int index) { return values[index]; }
  GLOAM_DEVICE float operator[](int index) const { return values[index]; }
};

template <typename ValueOf>
GLOAM_DEVICE Octet octet_of(const ValueOf& value_of) {
  Octet octet;
  GLOAM_UNROLL
  for (int index = 0; index < kOctet; ++index) octet[index] = value_of(index);
  return octet;
}

GLOAM_DEVICE Octet operator+(const Octet& one, const Octet& other) {
  return octet_of([&](int index) { return one[index] + other[index]; });
}
GLOAM_DEVICE Octet operator*(const Octet& one, const Octet& other) {
  return octet_of([&](int index) { return one[index] * other[index]; });
}
GLOAM_DEVICE Octet operator*(const Octet& octet, float factor) {
  return octet_of([&](int index) { return octet[index] * factor; });
}
GLOAM_DEVICE float dot(const Octet& one, const Octet& other) {
  float sum = 0;
  GLOAM_UNROLL
  for (int index = 0; index < kOctet; ++index) sum += one[index] * other[index];
  return sum;
}

GLOAM_DEVICE Octet load_octet(const float* from) {
  const Vector<float, 4> halves[2] = {load<Vector<float, 4>>(from), load<Vector<float, 4>>(from + 4)};
  return octet_of([&](int index) { return halves[index / 4].values[index % 4]; });
}

GLOAM_DEVICE void store_octet(float* to, const Octet& octet) {
  store(to, Vector<float, 4>{{octet[0], octet[1], octet[2], octet[3]}});
  store(to + 4, Vector<float, 4>{{octet[4], octet[5], octet[6], octet[7]}});
}

GLOAM_DEVICE Octet load_octet(const AnyRows& rows, int64_t row, int64_t column) {
  const int64_t offset = row * rows.stride + column;
  if (rows.is_float32) return load_octet(static_cast<const float*>(rows.data) + offset);
  const auto pairs = load<Vector<Pair, 4>>(static_cast<const BFloat16*>(rows.data) + offset);
  return octet_of([&](int index) {
    return index % 2 == 0 ? first_of(pairs.values[index / 2]) : second_of(pairs.values[index / 2]);
  });
}

GLOAM_DEVICE void store_octet(const AnyRows& rows, int64_t row, int64_t column, const Octet& octet) {
  const int64_t offset = row * rows.stride + column;
  if (rows.is_float32) return store_octet(static_cast<float*>(rows.data) + offset, octet);
  store(static_cast<BFloat16*>(rows.data) + offset,
        Vector<Pair, 4>{
            {pack(octet[0], octet[1]), pack(octet[2], octet[3]), pack(octet[4], octet[5]), pack(octet[6], octet[7])}});
}

GLOAM_DEVICE float sigmoid(float x) { return reciprocal(1 + power_of_two(-kLog2E * x)); }
GLOAM_DEVICE float silu(float x) { return x * sigmoid(x); }
GLOAM_DEVICE float silu_slope(float x) {
  const float gate = sigmoid(x);
  return gate * (1 + x * (1 - gate));
}

inline int64_t blocks_for(int64_t count, int64_t in_each) { return (count + in_each - 1) / in_each; }

// The place of a thread that takes a single octet.
struct Cell {
  static constexpr int kThreads = 256;

  int64_t row;
  int64_t column;

  static int64_t blocks(const Extent& extent) { return blocks_for(extent.rows * extent.width / kOctet, kThreads); }

  GLOAM_DEVICE static Cell of_thread(const Extent& extent) {
    const int64_t element = (int64_t{block_index()} * kThreads + thread_index()) * kOctet;
    const int64_t row = element / extent.width;
    return {row, element - row * extent.width};
  }
};

// The share of a thread that follows one octet down a strip of kStripRows rows.
struct Strip {
  static constexpr int kThreads = 128;

  int64_t index;
  int64_t first_row;
  int64_t end_row;
  int64_t column;

  static int64_t blocks(const Extent& extent) {
    return blocks_for(blocks_for(extent.rows, kStripRows) * (extent.width / kOctet), kThreads);
  }

  GLOAM_DEVICE static Strip of_thread(const Extent& extent) {
    const int64_t thread = int64_t{block_index()} * kThreads + thread_index();
    const int64_t index = thread / (extent.width / kOctet);
    return {index, index * kStripRows, smaller((index + 1) * kStripRows, extent.rows),
            thread * kOctet - index * extent.width};
  }

  GLOAM_DEVICE bool empty() const { return first_row >= end_row; }
};

}  // namespace gloam::kernels::cuda
