#include "kernels/cpu/flash_attention.h"

#include <map>
#include <vector>

#include "kernels/cpu/attention_block.h"
#include "kernels/cpu/threads.h"

namespace gloam::kernels {
namespace {

constexpr int64_t kBlockQueries = 64;  // a bit for each in a key's word of visibility

// One head of one sample. A backward task is the only writer of its keys' gradients, which fixes the order of the sums.
// Forward tasks also take turns at the blocks of queries, where there would otherwise be too few for the threads.
struct Task {
  int64_t head;
  Range keys;
  std::vector<Run> blocks;
};

// At least `wanted` tasks, if there are blocks enough. The longest samples come first, so the last to end are short.
std::vector<Task> plan_tasks(const FlashAttention& problem, int64_t wanted) {
  const std::vector<Run> all_blocks = blocks_of(problem.visibility.runs, kBlockQueries);
  std::map<int64_t, std::vector<Run>> samples;
  for (const Run& block : all_blocks) samples[block.first_key].push_back(block);

  const int64_t heads = problem.queries.heads;
  std::vector<Task> tasks;
  for (const auto& [first_key, blocks] : samples) {
    const int64_t count = std::ssize(blocks);
    const int64_t turns = std::min(count, ceil_div(wanted * count, heads * std::ssize(all_blocks)));
    const Range keys = Range{0, std::ranges::max(blocks, {}, &Run::reach).reach()}.shifted(first_key);
    for (int64_t head = 0; head < heads; ++head) {
      for (int64_t turn = 0; turn < turns; ++turn) {
        Task& task = tasks.emplace_back(Task{head, keys, {}});
        for (int64_t index = turn; index < count; index += turns) task.blocks.push_back(blocks[index]);
      }
    }
  }
  std::ranges::sort(tasks, {}, [](const Task& task) { return std::pair(-task.keys.size(), task.head); });
  return tasks;
}

// A task's keys and values, and which of them each query of a block sees.
class HeadKeys {
 public:
  KeyLayout load(const FlashAttention& problem, const Task& task) {
    const KeyLayout layout{problem.keys.width, round_up(problem.keys.width, kPadding), problem.values.width};
    const int64_t key_head = task.head / (problem.queries.heads / problem.keys.heads);
    const Range keys = task.keys;
    float* table = table_.reserve(keys.size() * layout.stride());
    // Padding is multiplied too, and could hold subnormal numbers, which are slow.
    if (layout.key_width % kPadding != 0 || layout.value_width % kPadding != 0) {
      std::fill_n(table, keys.size() * layout.stride(), 0.0F);
    }
    read_rows(problem.keys.head(key_head).row_block(keys), table, layout.stride());
    read_rows(problem.values.head(key_head).row_block(keys), table + layout.value_offset, layout.stride());
    return layout;
  }

  // Calls visit(keys, visible) for each chunk of the keys that some query of the block attends to.
  template <typename Visit>
  void for_chunks(const Run& block, Selection selection, const Visit& visit) {
    mark_visible(block, selection);
    positions_.clear();
    for (int32_t position = 0; position < block.reach(); ++position) {
      if (visible_[position] == 0) continue;
      visible_[positions_.size()] = visible_[position];
      positions_.push_back(position);
    }
    for (const Range chunk : pieces({0, std::ssize(positions_)}, kChunkKeys)) {
      visit(KeyRows{table_.data(), std::span(positions_).subspan(chunk.begin, chunk.size())}, &visible_[chunk.begin]);
    }
  }

 private:
  // Bit q of visible_[position] says whether query q of the block attends to that position.
  void mark_visible(const Run& block, Selection selection) {
    visible_.assign(block.reach(), 0);
    if (selection) {
      for (int64_t query = 0; query < block.rows.size(); ++query) {
        const uint64_t bit = uint64_t{1} << query;
        for (const int32_t position : selection.of(block.rows.begin + query)) visible_[position] |= bit;
      }
    } else {
      for (int64_t key = 0; key < block.reach(); ++key) {
        visible_[key] = ~uint64_t{0} << std::max<int64_t>(key - block.position, 0);
      }
    }
  }

  Scratch table_;
  std::vector<int32_t> positions_;
  std::vector<uint64_t> visible_;
};

thread_local HeadKeys head_keys;

void run_forward(const FlashAttention& problem, const Task& task) {
  thread_local AttentionForward attention;
  const KeyLayout layout = head_keys.load(problem, task);
  for (const Run& block : task.blocks) {
    const auto rows = [&](const Heads& heads) { return heads.head(task.head).row_block(block.rows); };
    attention.begin(layout, {rows(problem.queries)}, problem.scale);
    head_keys.for_chunks(block, problem.visibility.selection,
                         [&](KeyRows keys, const uint64_t* visible) { attention.attend(keys, visible); });
    attention.finish(rows(problem.out), rows(problem.statistics));
  }
}

void run_backward(const FlashAttention& problem, const FlashGradients& gradients, const Task& task) {
  thread_local AttentionBackward attention;
  thread_local BlockInputs inputs;
  thread_local Scratch probabilities;
  thread_local Scratch score_gradients;
  thread_local Scratch key_sums;
  const KeyLayout layout = head_keys.load(problem, task);
  const ChunkGradients chunk{probabilities.reserve(kChunkKeys * kBlockQueries),
                             score_gradients.reserve(kChunkKeys * kBlockQueries)};
  const Range keys = task.keys;
  float* sums = key_sums.reserve(keys.size() * layout.stride());
  std::fill_n(sums, keys.size() * layout.stride(), 0.0F);

  for (const Run& block : task.blocks) {
    const auto rows = [&](const Heads& heads) { return heads.head(task.head).row_block(block.rows); };
    attention.begin(layout, {rows(problem.queries)}, problem.scale, rows(problem.out), rows(gradients.out),
                    rows(problem.statistics), inputs);
    head_keys.for_chunks(block, problem.visibility.selection, [&](KeyRows chunk_keys, const uint64_t* visible) {
      attention.attend(chunk_keys, chunk, visible);
      add_key_gradients(layout, inputs, chunk, {sums, chunk_keys.rows});
    });
    attention.finish({rows(gradients.queries)});
  }
  write_rows(sums, layout.stride(), gradients.keys.head(task.head).row_block(keys));
  write_rows(sums + layout.value_offset, layout.stride(), gradients.values.head(task.head).row_block(keys));
}

}  // namespace

void flash_attention(const FlashAttention& problem) {
  const std::vector<Task> tasks = plan_tasks(problem, 4 * thread_count());
  parallel_for(std::ssize(tasks), [&](int64_t index) { run_forward(problem, tasks[index]); });
}

void flash_attention_backward(const FlashAttention& problem, const FlashGradients& gradients) {
  const std::vector<Task> tasks = plan_tasks(problem, 1);
  parallel_for(std::ssize(tasks), [&](int64_t index) { run_backward(problem, gradients, tasks[index]); });
}

}  // namespace gloam::kernels
