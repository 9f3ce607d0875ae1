// A task owns some channels of all tokens, so its sums need no other thread and have a fixed order.
#include "kernels/cpu/convolution.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "kernels/cpu/float_rows.h"
#include "kernels/cpu/threads.h"

namespace gloam::kernels {
namespace {

std::vector<Range> blocks_of_channels(int64_t channels) {
  constexpr int64_t kMostChannels = 512;
  return pieces({0, channels}, std::clamp(channels / thread_count() / kPadding * kPadding, kPadding, kMostChannels));
}

void add_product(const float* a, const float* b, float* sum, int64_t count) {
  simd().multiply_add(a, b, sum, sum, count);
}

// A task's rows are too short for the processor to fetch ahead by itself.
void prefetch_after(const Matrix& matrix, int64_t row) {
  constexpr int64_t kRowsAhead = 2;
  if (row + kRowsAhead >= matrix.rows) return;
  const auto* start = static_cast<const char*>(matrix.address(row + kRowsAhead, 0));
  for (int64_t at = 0; at < matrix.columns * bytes_of(matrix.element); at += kLineBytes) __builtin_prefetch(start + at);
}

class Channels {
 public:
  Channels(const Convolution& problem, Range channels)
      : problem_(&problem),
        channels_(channels),
        taps_(problem.filter.rows - 1),
        x_(problem.x.column_block(channels)),
        out_(problem.out.column_block(channels)),
        sum_(channels.size()),
        ones_(channels.size(), 1) {}

  void forward() {
    for (int64_t token = 0; token < problem_->out.rows; ++token) {
      simd().swiglu({sum_taps(token), ones_.data(), 1, INFINITY, channels_.size()}, out_.slot(token));
      out_.commit(token);
    }
  }

  void backward(const Matrix& x_gradient, const Matrix& filter_gradient) {
    const int64_t width = channels_.size();
    const bool filter_trains = filter_gradient.data != nullptr;
    std::vector<float> to_sum(width);
    std::vector<float> unused(width);
    for (int64_t token = 0; token < problem_->out.rows; ++token) {
      simd().swiglu_gradient({sum_taps(token), ones_.data(), 1, INFINITY, width}, out_.read(token), to_sum.data(),
                             unused.data());
      prefetch_after(x_gradient.column_block(channels_), token);
      if (filter_trains) add_product(to_sum.data(), ones_.data(), row(filter_gradient, taps_), width);
      for (int64_t tap = 0; tap < taps_; ++tap) {
        const int64_t source = problem_->sources[token * taps_ + tap];
        if (source < 0) continue;
        add_product(to_sum.data(), row(problem_->filter, tap), row(x_gradient, source), width);
        if (filter_trains) add_product(to_sum.data(), x_.read(source), row(filter_gradient, tap), width);
      }
    }
  }

 private:
  float* row(const Matrix& matrix, int64_t index) const {
    return static_cast<float*>(matrix.address(index, channels_.begin));
  }

  const float* sum_taps(int64_t token) {
    prefetch_after(problem_->x.column_block(channels_), token);
    prefetch_after(problem_->out.column_block(channels_), token);
    std::copy_n(row(problem_->filter, taps_), channels_.size(), sum_.data());
    for (int64_t tap = 0; tap < taps_; ++tap) {
      const int64_t source = problem_->sources[token * taps_ + tap];
      if (source >= 0) add_product(x_.read(source), row(problem_->filter, tap), sum_.data(), channels_.size());
    }
    return sum_.data();
  }

  const Convolution* problem_;
  Range channels_;
  int64_t taps_;
  FloatRows x_;
  FloatRows out_;
  std::vector<float> sum_;
  std::vector<float> ones_;  // SiLU is SwiGLU with a linear part of 1
};

}  // namespace

void convolve(const Convolution& problem) {
  const std::vector<Range> blocks = blocks_of_channels(problem.x.columns);
  parallel_shares(std::ssize(blocks), [&](int64_t block) { Channels(problem, blocks[block]).forward(); });
}

void convolve_backward(const Convolution& problem, const Matrix& x_gradient, const Matrix& filter_gradient) {
  const std::vector<Range> blocks = blocks_of_channels(problem.x.columns);
  parallel_shares(std::ssize(blocks),
                  [&](int64_t block) { Channels(problem, blocks[block]).backward(x_gradient, filter_gradient); });
}

}  // namespace gloam::kernels
