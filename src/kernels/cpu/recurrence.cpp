// A task is one head of one run. The backward pass keeps nothing from the forward pass: it first sweeps forward to find
// the state before each chunk, in scratch memory that the next task reuses.
#include "kernels/cpu/recurrence.h"

#include <numeric>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#include "kernels/cpu/recurrence_chunk.h"
#include "kernels/cpu/threads.h"

namespace gloam::kernels {
namespace {

// Products of decays pass through the subnormal numbers on their way to 0, and x86 takes a slow path for those.
class FlushSubnormals {
 public:
  FlushSubnormals(const FlushSubnormals&) = delete;
  FlushSubnormals& operator=(const FlushSubnormals&) = delete;
#ifdef __x86_64__
  FlushSubnormals() { _mm_setcsr(before_ | _MM_FLUSH_ZERO_ON); }
  ~FlushSubnormals() { _mm_setcsr(before_); }

 private:
  unsigned before_ = _mm_getcsr();
#else
  FlushSubnormals() = default;
  ~FlushSubnormals() = default;
#endif
};

class Task {
 public:
  Task(const Recurrence& problem, int64_t run, int64_t head)
      : problem_(&problem),
        run_(problem.runs[run]),
        state_row_(problem.state_rows[run]),
        head_(head),
        stride_(padded_stride(problem.inputs.values.width)),
        state_size_(problem.inputs.keys.width * stride_) {}

  void forward() const {
    thread_local Scratch storage;
    float* state = storage.reserve(state_size_);
    load_initial_state(state);
    for (const Range tokens : pieces(run_.rows, kChunkTokens)) {
      chunk.load(problem_->inputs, head_, tokens, state);
      chunk.write_output(out(tokens));
      chunk.advance(state);
    }
    if (state_row_ >= 0) write_rows(state, stride_, out(state_rows()));
  }

  void backward(const RecurrenceInputs& gradients) const {
    thread_local Scratch storage;
    const std::vector<Range> chunks = pieces(run_.rows, kChunkTokens);
    const int64_t count = std::ssize(chunks);
    float* states = storage.reserve((count + 1) * state_size_);
    load_initial_state(states);
    for (int64_t index = 0; index + 1 < count; ++index) {
      float* state = states + index * state_size_;
      chunk.load(problem_->inputs, head_, chunks[index], state);
      chunk.advance(std::copy_n(state, state_size_, state + state_size_) - state_size_);
    }
    float* state_gradient = states + count * state_size_;
    std::fill_n(state_gradient, state_size_, 0.0F);
    if (state_row_ >= 0) read_rows(out(state_rows()), state_gradient, stride_);
    for (int64_t index = count - 1; index >= 0; --index) {
      chunk.load(problem_->inputs, head_, chunks[index], states + index * state_size_);
      chunk.backward(out(chunks[index]), state_gradient, gradients);
    }
  }

 private:
  static inline thread_local RecurrenceChunk chunk;

  Matrix out(Range rows) const { return problem_->out.head(head_).row_block(rows); }
  Range state_rows() const { return {state_row_, state_row_ + problem_->inputs.keys.width}; }

  void load_initial_state(float* state) const {
    std::fill_n(state, state_size_, 0.0F);
    if (run_.position > 0) read_rows(problem_->initial.head(head_), state, stride_);
  }

  const Recurrence* problem_;
  Run run_;
  int64_t state_row_;
  int64_t head_;
  int64_t stride_;
  int64_t state_size_;
};

// Longest runs first, so that the last tasks to end are short.
void for_each_task(const Recurrence& problem, const std::function<void(const Task&)>& work) {
  std::vector<int64_t> runs(problem.runs.size());
  std::iota(runs.begin(), runs.end(), 0);
  std::ranges::sort(runs, std::greater{}, [&](int64_t run) { return problem.runs[run].rows.size(); });
  const int64_t heads = problem.inputs.values.heads;
  parallel_for(std::ssize(runs) * heads, [&](int64_t index) {
    [[maybe_unused]] const FlushSubnormals flushing;
    work(Task(problem, runs[index / heads], index % heads));
  });
}

}  // namespace

void recur(const Recurrence& problem) { for_each_task(problem, &Task::forward); }

void recur_one_token(const RecurrenceInputs& inputs, float* states, std::span<const int64_t> slots, const Heads& out) {
  const int64_t heads = inputs.values.heads;
  const int64_t key_width = inputs.keys.width;
  const int64_t value_width = inputs.values.width;
  parallel_for(std::ssize(slots) * heads, [&](int64_t index) {
    [[maybe_unused]] const FlushSubnormals flushing;
    thread_local Scratch storage;
    const int64_t token = index / heads;
    const int64_t head = index % heads;
    float* free = storage.reserve(3 * key_width + value_width + 1);
    const auto read = [&](const Heads& input, int64_t room) {
      const int64_t own = head / (heads / input.heads);
      read_rows(input.token(token).row_block({own, own + 1}), free, 0);
      return std::exchange(free, free + room);
    };
    float* decays = read(inputs.log_decays, key_width);
    std::fill(decays + inputs.log_decays.width, decays + key_width, decays[0]);
    simd().exp_shifted(decays, key_width, 0);
    simd().advance_state({.state = states + (slots[token] * heads + head) * key_width * value_width,
                          .key_width = key_width,
                          .value_width = value_width,
                          .query = read(inputs.queries, key_width),
                          .key = read(inputs.keys, key_width),
                          .decays = decays,
                          .beta = inputs.betas.width > 0 ? read(inputs.betas, 1) : nullptr,
                          .value = read(inputs.values, value_width),
                          .out = static_cast<float*>(out.token(token).address(head, 0))});
  });
}

void recur_backward(const Recurrence& problem, const RecurrenceInputs& gradients) {
  for_each_task(problem, [&](const Task& task) { task.backward(gradients); });
}

}  // namespace gloam::kernels
