#include "kernels/cpu/streams.h"

#include "kernels/cpu/threads.h"
#include "kernels/cpu/tiles.h"

namespace gloam::kernels {
namespace {

InRows read_token(const Streams& from, int64_t token, Scratch& storage) {
  const int64_t stride = padded_stride(from.streams.width);
  float* rows = storage.reserve(from.rows() * stride);
  read_rows(from.streams.token(token), rows, stride);
  read_rows(from.extra.token(token), rows + from.streams.heads * stride, stride);
  return {rows, stride};
}

// Token `token` of `to` = weights times rows
void write_mixed(const InRows& weights, const InRows& rows, int64_t count, const Streams& to, int64_t token) {
  thread_local Scratch storage;
  float* mixed = storage.reserve(to.rows() * rows.stride);
  multiply_tiles(weights, unpacked(rows), {mixed, rows.stride}, {to.rows(), count, to.streams.width}, Write::kReplace);
  write_rows(mixed, rows.stride, to.streams.token(token));
  write_rows(mixed + to.streams.heads * rows.stride, rows.stride, to.extra.token(token));
}

}  // namespace

void mix_streams(const Streams& in, const float* weights, const Heads& out) {
  const int64_t count = in.rows();
  parallel_rows(out.tokens, count * out.width, [&](Range tokens) {
    thread_local Scratch inputs;
    for (int64_t token = tokens.begin; token < tokens.end; ++token) {
      write_mixed({weights + token * out.heads * count, count}, read_token(in, token, inputs), count, {out, {}}, token);
    }
  });
}

void mix_streams_backward(const Streams& in, const float* weights, const Heads& out_gradient,
                          const Streams& in_gradient, float* weight_gradients) {
  const int64_t count = in.rows();
  parallel_rows(out_gradient.tokens, count * out_gradient.width, [&](Range tokens) {
    thread_local Scratch inputs;
    thread_local Scratch incoming;
    for (int64_t token = tokens.begin; token < tokens.end; ++token) {
      const int64_t first = token * out_gradient.heads * count;
      const InRows rows = read_token(in, token, inputs);
      const InRows gradients = read_token({out_gradient, {}}, token, incoming);
      write_mixed({weights + first, 1, count}, gradients, out_gradient.heads, in_gradient, token);
      for (int64_t pair = 0; pair < out_gradient.heads * count; ++pair) {
        weight_gradients[first + pair] =
            simd().dot(gradients.row(pair / count), rows.row(pair % count), out_gradient.width);
      }
    }
  });
}

}  // namespace gloam::kernels
