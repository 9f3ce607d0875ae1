// A task owns some channels of all tokens, so its sums need no other thread and have a fixed order.
#include "kernels/cpu/convolution.h"

#include <algorithm>
#include <vector>

#include "kernels/cpu/float_rows.h"
#include "kernels/cpu/threads.h"

namespace gloam::kernels {
namespace {

std::vector<Range> blocks_of_channels(int64_t channels) {
  constexpr int64_t kMostChannels = 1024;
  return pieces({0, channels}, std::clamp(channels / thread_count() / kPadding * kPadding, kPadding, kMostChannels));
}

class Channels {
 public:
  Channels(const Convolution& problem, Range channels)
      : problem_(&problem),
        channels_(channels),
        x_(problem.x.column_block(channels)),
        out_(problem.out.column_block(channels)),
        converted_(problem.filter.rows - 1) {}

  void forward() {
    for (int64_t token = 0; token < problem_->out.rows; ++token) {
      simd().filter_row(row_of(token, [](int64_t /*source*/) { return nullptr; }), out_.slot(token));
      out_.commit(token);
    }
  }

  void backward(const Matrix& x_gradient, const Matrix& filter_gradient) {
    const int64_t width = channels_.size();
    // A row is cleared when it is first needed, and so is still in the cache for the sums.
    std::vector<bool> is_cleared(x_.rows);
    const auto gradient_of = [&](int64_t source) {
      if (!is_cleared[source]) std::fill_n(row(x_gradient, source), width, 0.0F);
      is_cleared[source] = true;
      return row(x_gradient, source);
    };
    std::vector<float> to_sum(width);
    for (int64_t token = 0; token < problem_->out.rows; ++token) {
      simd().filter_row_gradient(row_of(token, gradient_of), out_.read(token), to_sum.data());
      if (filter_gradient.data != nullptr) add_to_filter(filter_gradient, token, to_sum.data());
    }
    for (int64_t source = 0; source < x_.rows; ++source) gradient_of(source);
  }

 private:
  int64_t reach() const { return std::ssize(converted_); }
  int64_t source_of(int64_t token, int64_t tap) const { return problem_->sources[token * reach() + tap]; }

  float* row(const Matrix& matrix, int64_t index) const {
    return static_cast<float*>(matrix.address(index, channels_.begin));
  }

  template <typename GradientOf>
  FilteredRow row_of(int64_t token, const GradientOf& gradient_of) {
    taps_.clear();
    for (int64_t tap = 0; tap < reach(); ++tap) {
      const int64_t source = source_of(token, tap);
      if (source < 0) continue;
      taps_.push_back({as_float32(x_.row_block({source, source + 1}), converted_[tap]).data, row(problem_->filter, tap),
                       gradient_of(source)});
    }
    return {taps_.data(), std::ssize(taps_), row(problem_->filter, reach()), channels_.size(), x_.row_stride};
  }

  void add_to_filter(const Matrix& filter_gradient, int64_t token, const float* to_sum) const {
    auto taken = taps_.begin();
    for (int64_t tap = 0; tap < reach(); ++tap) {
      float* sum = row(filter_gradient, tap);
      if (source_of(token, tap) >= 0) simd().multiply_add(to_sum, (taken++)->x, sum, sum, channels_.size());
    }
    float* to_bias = row(filter_gradient, reach());
    for (int64_t i = 0; i < channels_.size(); ++i) to_bias[i] += to_sum[i];
  }

  const Convolution* problem_;
  Range channels_;
  Matrix x_;
  FloatRows out_;
  std::vector<Scratch> converted_;  // for each tap
  std::vector<Tap> taps_;           // of the latest token, without those that have no source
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
