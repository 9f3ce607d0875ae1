// A task takes a few tokens, whose matrices lie side by side so that each step is one loop over the tokens. The
// backward pass goes forward again, and keeps every matrix on the way.
#include "kernels/cpu/sinkhorn.h"

#include <array>
#include <vector>

#include "kernels/cpu/threads.h"

namespace gloam::kernels {
namespace {

constexpr int64_t kTaskTokens = 16;

using Entry = std::array<float, kTaskTokens>;
using Square = std::vector<Entry>;

class Task {
 public:
  Task(const Sinkhorn& problem, int64_t index)
      : problem_(&problem), tokens_{index * kTaskTokens, std::min((index + 1) * kTaskTokens, problem.tokens)} {}

  // Absent tokens have ones.
  Square load(const float* from) const {
    Square square(problem_->streams * problem_->streams);
    for (int64_t entry = 0; entry < std::ssize(square); ++entry) {
      square[entry].fill(1);
      std::copy_n(from + entry * problem_->tokens + tokens_.begin, tokens_.size(), square[entry].begin());
    }
    return square;
  }

  void store(const Square& square, float* to) const {
    for (int64_t entry = 0; entry < std::ssize(square); ++entry) {
      std::copy_n(square[entry].begin(), tokens_.size(), to + entry * problem_->tokens + tokens_.begin);
    }
  }

  void normalise(int64_t step, Square& matrix) const {
    for (int64_t line = 0; line < problem_->streams; ++line) {
      const Entry divisor = divisor_of(step, line, matrix);
      along(step, line, [&](int64_t entry, int64_t token) { matrix[entry][token] /= divisor[token]; });
    }
  }

  // From the gradient of a step's result to that of its input.
  void undo(int64_t step, const Square& input, Square& gradient) const {
    for (int64_t line = 0; line < problem_->streams; ++line) {
      const Entry divisor = divisor_of(step, line, input);
      Entry mean{};
      along(step, line,
            [&](int64_t entry, int64_t token) { mean[token] += input[entry][token] * gradient[entry][token]; });
      for (int64_t token = 0; token < kTaskTokens; ++token) mean[token] /= divisor[token];
      along(step, line, [&](int64_t entry, int64_t token) {
        gradient[entry][token] = (gradient[entry][token] - mean[token]) / divisor[token];
      });
    }
  }

 private:
  // Visits what one sum of a step runs along: a column in an even step, and a row in an odd one.
  template <typename Visit>
  void along(int64_t step, int64_t line, const Visit& visit) const {
    const int64_t streams = problem_->streams;
    for (int64_t place = 0; place < streams; ++place) {
      const int64_t entry = step % 2 == 0 ? place * streams + line : line * streams + place;
      for (int64_t token = 0; token < kTaskTokens; ++token) visit(entry, token);
    }
  }

  Entry divisor_of(int64_t step, int64_t line, const Square& matrix) const {
    Entry sum{};
    along(step, line, [&](int64_t entry, int64_t token) { sum[token] += matrix[entry][token]; });
    for (float& value : sum) value += problem_->epsilon;
    return sum;
  }

  const Sinkhorn* problem_;
  Range tokens_;
};

}  // namespace

void sinkhorn(const Sinkhorn& problem, float* out) {
  parallel_for(ceil_div(problem.tokens, kTaskTokens), [&](int64_t index) {
    const Task task(problem, index);
    Square matrix = task.load(problem.matrices);
    for (int64_t step = 0; step < problem.normalisations; ++step) task.normalise(step, matrix);
    task.store(matrix, out);
  });
}

void sinkhorn_backward(const Sinkhorn& problem, const float* out_gradient, float* gradient) {
  parallel_for(ceil_div(problem.tokens, kTaskTokens), [&](int64_t index) {
    const Task task(problem, index);
    std::vector<Square> inputs(problem.normalisations, task.load(problem.matrices));
    for (int64_t step = 1; step < problem.normalisations; ++step) {
      task.normalise(step - 1, inputs[step] = inputs[step - 1]);
    }
    Square sums = task.load(out_gradient);
    for (int64_t step = problem.normalisations - 1; step >= 0; --step) task.undo(step, inputs[step], sums);
    task.store(sums, gradient);
  });
}

}  // namespace gloam::kernels
