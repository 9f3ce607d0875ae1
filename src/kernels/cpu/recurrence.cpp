// A task is one head of one run. The backward pass keeps nothing from the forward pass: it first sweeps forward to find
// the state before each chunk and its solution, in scratch memory that the next task reuses.
//
// Where that leaves threads idle, tasks are cut further, which repeats some work and changes no bit. Going forward, the
// columns of the state are independent. Going backward, a task takes some of the chunks, and first sweeps to them
// from both ends of the run.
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
    for (int64_t index = 0; index < chunks(); ++index) {
      load(index, index + 1);
      chunk.fetch(out(tokens_of(index)));
      chunk.solve(state);
      chunk.write_output(out(tokens_of(index)));
      chunk.advance(state);
    }
    if (state_row_ >= 0) write_rows(state, stride_, out(state_rows()));
  }

  void backward(const RecurrenceInputs& gradients, int64_t parts, int64_t part) const {
    thread_local Scratch storage;
    const Range own = share(chunks(), parts, part);
    if (own.empty()) return;
    const int64_t record = state_size_ + round_up(RecurrenceChunk::solution_size(problem_->out.width), kPadding);
    float* records = storage.reserve((own.size() + 1) * record);
    const auto state_before = [&](int64_t index) { return records + std::max<int64_t>(index - own.begin, 0) * record; };
    const auto solution = [&](int64_t index) { return state_before(index) + state_size_; };
    load_initial_state(records);
    for (int64_t index = 0; index < own.end; ++index) {
      load(index, index + 1);
      chunk.fetch(float_matrix(state_before(index + 1), 1, record, 0));
      chunk.solve(state_before(index));
      if (index >= own.begin) chunk.keep(solution(index));
      if (index + 1 < own.end) chunk.advance(state_before(index + 1));
    }
    float* state_gradient = state_before(own.end);
    std::fill_n(state_gradient, state_size_, 0.0F);
    if (state_row_ >= 0) read_rows(out(state_rows()), state_gradient, stride_);
    for (int64_t index = chunks() - 1; index >= own.begin; --index) {
      load(index, index - 1);
      chunk.fetch(out(tokens_of(index - 1)));
      if (index >= own.end) {
        chunk.pair();
        chunk.retreat(out(tokens_of(index)), state_gradient);
        continue;
      }
      for (const Heads* to : {&gradients.queries, &gradients.keys, &gradients.values, &gradients.log_decays}) {
        chunk.fetch(to->head(head_).row_block(tokens_of(index)));
      }
      chunk.fetch(float_matrix(state_before(index - 1), 1, record, 0));
      chunk.recall(state_before(index), solution(index));
      chunk.backward(out(tokens_of(index)), state_gradient, gradients);
    }
  }

 private:
  static inline thread_local RecurrenceChunk chunk;

  int64_t chunks() const { return ceil_div(run_.rows.size(), kChunkTokens); }
  // Empty past either end.
  Range tokens_of(int64_t index) const {
    return Range{index, index + 1}.scaled(kChunkTokens).shifted(run_.rows.begin).overlap(run_.rows);
  }
  void load(int64_t index, int64_t later) const {
    chunk.load(problem_->inputs, head_, tokens_of(index), tokens_of(later));
  }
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

// Each part of a task repeats some of its work, so more would gain little.
constexpr int64_t kMostParts = 4;

int64_t parts_for(int64_t tasks) { return std::min(kMostParts, ceil_div(thread_count(), std::max<int64_t>(tasks, 1))); }

// Calls work(run, head, part). Longest runs come first, so that the last tasks to end are short.
void for_each_task(const Recurrence& problem, int64_t parts,
                   const std::function<void(int64_t, int64_t, int64_t)>& work) {
  std::vector<int64_t> runs(problem.runs.size());
  std::iota(runs.begin(), runs.end(), 0);
  std::ranges::sort(runs, std::greater{}, [&](int64_t run) { return problem.runs[run].rows.size(); });
  const int64_t heads = problem.inputs.values.heads;
  const std::vector<int64_t> order = spread_order(heads);
  parallel_for(std::ssize(runs) * heads * parts, [&](int64_t index) {
    [[maybe_unused]] const FlushSubnormals flushing;
    work(runs[index / parts / heads], order[index / parts % heads], index % parts);
  });
}

// The columns of the values, in whole vectors, for so many tasks to keep the threads busy.
std::vector<Range> value_columns(int64_t width, int64_t tasks) {
  return pieces({0, width}, round_up(ceil_div(width, parts_for(tasks)), kPadding));
}

Heads narrowed(Heads heads, Range columns) {
  heads.data = heads.token(0).address(0, columns.begin);
  heads.width = columns.size();
  return heads;
}

}  // namespace

void recur(const Recurrence& problem) {
  const Heads& values = problem.inputs.values;
  const std::vector<Range> columns = value_columns(values.width, std::ssize(problem.runs) * values.heads);
  for_each_task(problem, std::ssize(columns), [&](int64_t run, int64_t head, int64_t part) {
    Recurrence own = problem;
    for (Heads* heads : {&own.inputs.values, &own.initial, &own.out}) *heads = narrowed(*heads, columns[part]);
    Task(own, run, head).forward();
  });
}

void recur_one_token(const RecurrenceInputs& inputs, float* states, std::span<const int64_t> slots, const Heads& out) {
  const int64_t heads = inputs.values.heads;
  const int64_t key_width = inputs.keys.width;
  const int64_t value_width = inputs.values.width;
  const std::vector<Range> parts = value_columns(value_width, std::ssize(slots) * heads);
  parallel_for(std::ssize(slots) * heads * std::ssize(parts), [&](int64_t task) {
    [[maybe_unused]] const FlushSubnormals flushing;
    thread_local Scratch storage;
    const int64_t index = task / std::ssize(parts);
    const Range columns = parts[task % std::ssize(parts)];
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
    simd().advance_state({.state = states + (slots[token] * heads + head) * key_width * value_width + columns.begin,
                          .stride = value_width,
                          .key_width = key_width,
                          .value_width = columns.size(),
                          .query = read(inputs.queries, key_width),
                          .key = read(inputs.keys, key_width),
                          .decays = decays,
                          .beta = inputs.betas.width > 0 ? read(inputs.betas, 1) : nullptr,
                          .value = read(inputs.values, value_width) + columns.begin,
                          .out = static_cast<float*>(out.token(token).address(head, columns.begin))});
  });
}

void recur_backward(const Recurrence& problem, const RecurrenceInputs& gradients) {
  const int64_t parts = parts_for(std::ssize(problem.runs) * problem.inputs.values.heads);
  for_each_task(problem, parts, [&](int64_t run, int64_t head, int64_t part) {
    Task(problem, run, head).backward(gradients, parts, part);
  });
}

}  // namespace gloam::kernels
