#include "kernels/cpu/streams.h"

#include "kernels/cpu/threads.h"
#include "kernels/cpu/tiles.h"

namespace gloam::kernels {
namespace {

int64_t rows_in(Stacked parts) {
  int64_t rows = 0;
  for (const Heads& part : parts) rows += part.heads;
  return rows;
}

InRows read_token(Stacked parts, int64_t token, Scratch& storage) {
  const int64_t stride = padded_stride(parts.front().width);
  float* row = storage.reserve(rows_in(parts) * stride);
  for (const Heads& part : parts) {
    read_rows(part.token(token), row, stride);
    row += part.heads * stride;
  }
  return {storage.data(), stride};
}

// to = weights times `count` rows
void write_mixed(const InRows& weights, const InRows& rows, int64_t count, const Matrix& to) {
  thread_local Scratch storage;
  const bool in_place = to.element == Element::kFloat32;
  const OutRows mixed = in_place ? OutRows{static_cast<float*>(to.data), to.row_stride}
                                 : OutRows{storage.reserve(to.rows * rows.stride), rows.stride};
  multiply_tiles(weights, unpacked(rows), mixed, {to.rows, count, to.columns}, Write::kReplace);
  if (!in_place) write_rows(mixed.data, mixed.stride, to);
}

}  // namespace

void mix_streams(Stacked in, const float* weights, const Heads& out) {
  const int64_t count = rows_in(in);
  parallel_rows(out.tokens, count * out.width, [&](Range tokens) {
    thread_local Scratch inputs;
    for (int64_t token = tokens.begin; token < tokens.end; ++token) {
      write_mixed({weights + token * out.heads * count, count}, read_token(in, token, inputs), count, out.token(token));
    }
  });
}

void mix_streams_backward(Stacked in, const float* weights, const Heads& out_gradient, const Heads& last_gradient,
                          float* weight_gradients) {
  const int64_t count = rows_in(in);
  parallel_rows(out_gradient.tokens, count * out_gradient.width, [&](Range tokens) {
    thread_local Scratch inputs;
    thread_local Scratch incoming;
    for (int64_t token = tokens.begin; token < tokens.end; ++token) {
      const int64_t first = token * out_gradient.heads * count;
      const InRows rows = read_token(in, token, inputs);
      const InRows gradients = read_token({&out_gradient, 1}, token, incoming);
      write_mixed({weights + first + count - last_gradient.heads, 1, count}, gradients, out_gradient.heads,
                  last_gradient.token(token));
      for (int64_t pair = 0; pair < out_gradient.heads * count; ++pair) {
        weight_gradients[first + pair] =
            simd().dot(gradients.row(pair / count), rows.row(pair % count), out_gradient.width);
      }
    }
  });
}

}  // namespace gloam::kernels
