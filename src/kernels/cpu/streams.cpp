#include "kernels/cpu/streams.h"

#include <vector>

#include "kernels/cpu/threads.h"
#include "kernels/cpu/tiles.h"

namespace gloam::kernels {
namespace {

int64_t rows_in(Stacked parts) {
  int64_t rows = 0;
  for (const Heads& part : parts) rows += part.heads;
  return rows;
}

// The rows of one token at a time, as float32.
class TokenRows {
 public:
  explicit TokenRows(Stacked parts) : parts_(parts), converted_(parts.size()) {}

  std::span<const float* const> read(int64_t token) {
    rows_.clear();
    for (size_t part = 0; part < parts_.size(); ++part) {
      const InRows rows = as_float32(parts_[part].token(token), converted_[part]);
      for (int64_t row = 0; row < parts_[part].heads; ++row) rows_.push_back(rows.row(row));
    }
    return rows_;
  }

 private:
  Stacked parts_;
  std::vector<Scratch> converted_;
  std::vector<const float*> rows_;
};

// to = weights times rows
void write_mixed(const InRows& weights, std::span<const float* const> rows, const Matrix& to) {
  thread_local Scratch storage;
  const bool in_place = to.element == Element::kFloat32;
  const OutRows mixed = in_place ? OutRows{static_cast<float*>(to.data), to.row_stride}
                                 : OutRows{storage.reserve(to.rows * to.columns), to.columns};
  simd().mix_rows({rows.data(), std::ssize(rows), to.columns, weights.data, weights.stride, weights.step, mixed.data,
                   mixed.stride, to.rows});
  if (!in_place) write_rows(mixed.data, mixed.stride, to);
}

// out[i] = dot(a, rows[i])
void write_dots(const float* a, std::span<const float* const> rows, int64_t width, float* out) {
  int64_t row = 0;
  for (; row + kDotRows <= std::ssize(rows); row += kDotRows) simd().dots(a, &rows[row], width, out + row);
  for (; row < std::ssize(rows); ++row) out[row] = simd().dot(a, rows[row], width);
}

}  // namespace

void mix_streams(Stacked in, const float* weights, const Heads& out) {
  const int64_t count = rows_in(in);
  parallel_rows(out.tokens, count * out.width, [&](Range tokens) {
    TokenRows inputs(in);
    for (int64_t token = tokens.begin; token < tokens.end; ++token) {
      write_mixed({weights + token * out.heads * count, count}, inputs.read(token), out.token(token));
    }
  });
}

void mix_streams_backward(Stacked in, const float* weights, const Heads& out_gradient, const Heads& last_gradient,
                          float* weight_gradients) {
  const int64_t count = rows_in(in);
  parallel_rows(out_gradient.tokens, count * out_gradient.width, [&](Range tokens) {
    TokenRows inputs(in);
    TokenRows incoming({&out_gradient, 1});
    for (int64_t token = tokens.begin; token < tokens.end; ++token) {
      const int64_t first = token * out_gradient.heads * count;
      const std::span<const float* const> rows = inputs.read(token);
      const std::span<const float* const> gradients = incoming.read(token);
      write_mixed({weights + first + count - last_gradient.heads, 1, count}, gradients, last_gradient.token(token));
      for (int64_t row = 0; row < out_gradient.heads; ++row) {
        write_dots(gradients[row], rows, out_gradient.width, weight_gradients + first + row * count);
      }
    }
  });
}

}  // namespace gloam::kernels
