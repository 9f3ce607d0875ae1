// The block of vectors is the heads that share a key head. Keys are read once, a chunk at a time, into a table that
// stays in the cache.
#include "kernels/cpu/decode_attention.h"

#include <array>
#include <numeric>

#include "kernels/cpu/attention_block.h"
#include "kernels/cpu/threads.h"

namespace gloam::kernels {
namespace {

struct Task {
  Run run;
  int64_t key_head;
  Range heads;
};

// With few sequences, the heads of a group are shared among the threads too. That changes no sum.
std::vector<Task> plan_tasks(const FlashAttention& problem) {
  const int64_t group = problem.queries.heads / problem.keys.heads;
  const bool is_few = std::ssize(problem.visibility.runs) * problem.keys.heads < thread_count();
  std::vector<Task> tasks;
  for (const Run& run : problem.visibility.runs) {
    for (int64_t key_head = 0; key_head < problem.keys.heads; ++key_head) {
      for (const Range heads : pieces(Range{key_head, key_head + 1}.scaled(group), is_few ? kPadding : group)) {
        tasks.push_back({run, key_head, heads});
      }
    }
  }
  std::ranges::sort(tasks, std::greater{}, [](const Task& task) { return task.run.position; });
  return tasks;
}

void attend(const FlashAttention& problem, const Task& task) {
  thread_local AttentionForward attention;
  thread_local Scratch storage;
  const bool are_latents = problem.values.data == problem.keys.data;
  const KeyLayout layout{problem.keys.width, are_latents ? 0 : round_up(problem.keys.width, kPadding),
                         problem.values.width};
  float* table = storage.reserve(kChunkKeys * layout.stride());
  // Padding is multiplied too, and could hold subnormal numbers, which are slow.
  if (layout.key_width % kPadding != 0 || layout.value_width % kPadding != 0) {
    std::fill_n(table, kChunkKeys * layout.stride(), 0.0F);
  }
  const auto load = [&](Range positions, int64_t table_row) {
    const Range rows = positions.shifted(task.run.first_key);
    float* to = table + table_row * layout.stride();
    read_rows(problem.keys.head(task.key_head).row_block(rows), to, layout.stride());
    if (are_latents) return;
    read_rows(problem.values.head(task.key_head).row_block(rows), to + layout.value_offset, layout.stride());
  };
  std::array<int32_t, kChunkKeys> table_rows{};
  std::iota(table_rows.begin(), table_rows.end(), 0);  // NOLINT(modernize-use-ranges): ranges::iota is C++23

  const int64_t query = task.run.rows.begin;
  const Selection selection = problem.visibility.selection;
  const std::span<const int32_t> selected = selection ? selection.of(query) : std::span<const int32_t>();
  const auto own = [&](const Heads& heads) { return heads.token(query).row_block(task.heads); };
  attention.begin(layout, {own(problem.queries)}, problem.scale);
  for (const Range chunk : pieces({0, selection ? std::ssize(selected) : task.run.reach()}, kChunkKeys)) {
    if (!selection) load(chunk, 0);
    for (int64_t slot = chunk.begin; selection && slot < chunk.end; ++slot) {
      load({selected[slot], selected[slot] + 1}, slot - chunk.begin);
    }
    attention.attend({table, std::span(table_rows).first(chunk.size())});
  }
  attention.finish(own(problem.out), own(problem.statistics));
}

}  // namespace

void decode_attention(const FlashAttention& problem) {
  const std::vector<Task> tasks = plan_tasks(problem);
  parallel_for(std::ssize(tasks), [&](int64_t index) { attend(problem, tasks[index]); });
}

}  // namespace gloam::kernels
