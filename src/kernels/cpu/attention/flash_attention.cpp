#include "kernels/cpu/attention/flash_attention.h"

#include <map>
#include <vector>

#include "kernels/cpu/attention/attention_block.h"
#include "kernels/cpu/attention/query_blocks.h"
#include "kernels/cpu/threads.h"

namespace gloam::kernels {
namespace {

constexpr int64_t kTasksPerThread = 4;
constexpr int64_t kFewestTaskKeys = 2 * kChunkKeys;

// Some blocks of queries against some keys, of one head of one sample.
struct Task {
  int64_t head;
  int64_t first_key;  // of the sample
  Range positions;    // of the keys
  std::vector<Run> blocks;

  Range keys() const { return positions.shifted(first_key); }
};

// The longest come first, so that the last to end are short.
std::vector<Task> heads_of_samples(const FlashAttention& problem) {
  std::map<int64_t, std::vector<Run>> samples;
  for (const Run& block : blocks_of(problem.visibility.runs, kBlockQueries)) samples[block.first_key].push_back(block);
  std::vector<Task> longest_first;
  longest_first.reserve(samples.size());
  for (const auto& [first_key, blocks] : samples) {
    longest_first.push_back({0, first_key, {0, std::ranges::max(blocks, {}, &Run::reach).reach()}, blocks});
  }
  std::ranges::sort(longest_first, {}, [](const Task& task) { return -task.positions.size(); });
  std::vector<Task> tasks;
  for (const Task& sample : longest_first) {
    for (const int64_t head : spread_order(problem.queries.heads)) tasks.emplace_back(sample).head = head;
  }
  return tasks;
}

// How many parts to cut a task into, for all of them to keep the threads busy.
int64_t parts_of(const Task& task, const FlashAttention& problem) {
  const int64_t all_blocks = ceil_div(problem.queries.tokens, kBlockQueries) * problem.queries.heads;
  return ceil_div(kTasksPerThread * thread_count() * std::ssize(task.blocks), all_blocks);
}

// The parts take turns at the blocks.
std::vector<Task> cut_by_queries(const std::vector<Task>& tasks, const FlashAttention& problem) {
  std::vector<Task> parts;
  for (const Task& task : tasks) {
    const int64_t count = std::ssize(task.blocks);
    const int64_t turns = std::min(count, parts_of(task, problem));
    for (int64_t turn = 0; turn < turns; ++turn) {
      Task& part = parts.emplace_back(Task{task.head, task.first_key, {}, {}});
      for (int64_t index = turn; index < count; index += turns) part.blocks.push_back(task.blocks[index]);
      part.positions.end = std::ranges::max(part.blocks, {}, &Run::reach).reach();
    }
  }
  return parts;
}

std::vector<Task> cut_by_keys(const std::vector<Task>& tasks, const FlashAttention& problem) {
  std::vector<Task> parts;
  for (const Task& task : tasks) {
    const int64_t size = std::max(kFewestTaskKeys, ceil_div(task.positions.size(), parts_of(task, problem)));
    for (const Range positions : pieces(task.positions, size)) {
      Task& part = parts.emplace_back(Task{task.head, task.first_key, positions, task.blocks});
      std::erase_if(part.blocks, [&](const Run& block) { return block.reach() <= positions.begin; });
    }
  }
  std::ranges::sort(parts, {}, [](const Task& part) { return -std::ssize(part.blocks); });
  return parts;
}

// A task's keys and values.
class HeadKeys {
 public:
  KeyLayout load(const FlashAttention& problem, const QueryBlocks& blocks, const Task& task) {
    blocks_ = &blocks;
    scores_ = problem.scores != nullptr ? problem.scores + task.head * blocks.scores_of_a_head() : nullptr;
    const KeyLayout layout =
        KeyLayout::of(problem.queries.width, problem.queries.width, problem.values.width, problem.may_round);
    const int64_t key_head = task.head / (problem.queries.heads / problem.keys.heads);
    const Range keys = task.keys();
    float* table = table_.reserve(keys.size() * layout.stride());
    // Padding is multiplied too, and could hold subnormal numbers, which are slow.
    if (layout.key_width % kPadding != 0 || layout.value_width % kPadding != 0) {
      std::fill_n(table, keys.size() * layout.stride(), 0.0F);
    }
    layout.fill(problem.keys.head(key_head).row_block(keys), table, 0);
    if (problem.key_endings.columns > 0) layout.fill(problem.key_endings.row_block(keys), table, problem.keys.width);
    layout.fill(problem.values.head(key_head).row_block(keys), table, layout.value_offset);
    return layout;
  }

  // Calls visit(chunk) for each chunk of the keys that some query of the block attends to. The block is one of the
  // task's own. Meanwhile the next chunk's kept scores are fetched, and bit by bit the next block's `inputs`.
  template <typename Visit>
  void for_chunks(const Task& task, const Run& block, std::initializer_list<const Heads*> inputs, Lookahead& ahead,
                  const Visit& visit) {
    blocks_->list_keys(block, task.positions, listed_);
    const KeyRows keys{table_.data(), listed_.positions};
    const int64_t padded = round_up(block.rows.size(), kPadding);
    const int64_t chunks = ceil_div(std::ssize(keys.rows), kChunkKeys);
    for (int64_t index = 0; index < chunks; ++index) {
      const int64_t slot = index * kChunkKeys;
      float* scores = scores_ != nullptr ? scores_ + listed_.first_score + slot * padded : nullptr;
      ahead.clear();
      if (scores != nullptr && index + 1 < chunks) {
        ahead.add(scores + kChunkKeys * padded, kChunkKeys * padded * int64_t{sizeof(float)});
      }
      if (&block != &task.blocks.back()) {
        for (const Heads* input : inputs) {
          ahead.add(input->head(task.head).row_block((&block + 1)->rows), chunks, index);
        }
      }
      visit(KeyChunk{keys.chunk(slot), &listed_.visible[slot], scores});
    }
  }

 private:
  const QueryBlocks* blocks_ = nullptr;
  float* scores_ = nullptr;  // of this head, if they are kept
  Scratch table_;
  BlockKeys listed_;
};

thread_local HeadKeys head_keys;

void run_forward(const FlashAttention& problem, const QueryBlocks& blocks, const Task& task) {
  thread_local AttentionForward attention;
  const KeyLayout layout = head_keys.load(problem, blocks, task);
  for (const Run& block : task.blocks) {
    const auto rows = [&](const Heads& heads) { return heads.head(task.head).row_block(block.rows); };
    attention.begin(layout, {rows(problem.queries)}, problem.scale);
    head_keys.for_chunks(task, block, {&problem.queries, &problem.out}, attention.ahead(),
                         [&](const KeyChunk& chunk) { attention.attend(chunk); });
    attention.finish(rows(problem.out), rows(problem.statistics));
  }
}

enum class Gradients : uint8_t { kAll, kOfQueries, kOfKeys };

// A task is the only writer of the gradients that it takes, which fixes the order of their sums.
void run_backward(const FlashAttention& problem, const FlashGradients& gradients, const QueryBlocks& blocks,
                  const Task& task, Gradients taken) {
  thread_local AttentionBackward attention;
  thread_local KeyFactors factors;
  thread_local Scratch key_sums;
  const KeyLayout layout = head_keys.load(problem, blocks, task);
  const int64_t stride = layout.gradient_stride();
  const bool of_queries = taken != Gradients::kOfKeys;
  const Range keys = taken == Gradients::kOfQueries ? Range() : task.keys();
  float* sums = key_sums.reserve(keys.size() * stride);
  std::fill_n(sums, keys.size() * stride, 0.0F);
  const auto take_chunk = [&](const KeyChunk& chunk) {
    attention.weigh(chunk, 0);
    if (of_queries) attention.add_to_queries(chunk.keys);
    if (!keys.empty()) factors.add_to({sums, chunk.keys.rows}, 0, &attention.ahead());
  };

  for (const Run& block : task.blocks) {
    const auto rows = [&](const Heads& heads) { return heads.head(task.head).row_block(block.rows); };
    attention.begin(layout, {rows(problem.queries)}, problem.scale,
                    {rows(problem.out), rows(gradients.out), rows(problem.statistics)}, factors, kChunkKeys);
    head_keys.for_chunks(task, block, {&problem.queries, &problem.out, &gradients.out, &gradients.queries},
                         attention.ahead(), take_chunk);
    if (of_queries) attention.finish({rows(gradients.queries)});
  }
  if (keys.empty()) return;
  write_rows(sums, stride, gradients.keys.head(task.head).row_block(keys));
  if (problem.key_endings.columns > 0) {
    write_rows(sums + problem.keys.width, stride, gradients.key_endings.head(task.head).row_block(keys));
  }
  write_rows(sums + layout.value_offset, stride, gradients.values.head(task.head).row_block(keys));
}

}  // namespace

void flash_attention(const FlashAttention& problem) {
  const QueryBlocks blocks(problem.visibility);
  const std::vector<Task> tasks = cut_by_queries(heads_of_samples(problem), problem);
  parallel_for(std::ssize(tasks), [&](int64_t index) { run_forward(problem, blocks, tasks[index]); });
}

void flash_attention_backward(const FlashAttention& problem, const FlashGradients& gradients) {
  const QueryBlocks blocks(problem.visibility);
  const auto run = [&](const std::vector<Task>& tasks, Gradients taken) {
    parallel_for(std::ssize(tasks),
                 [&](int64_t index) { run_backward(problem, gradients, blocks, tasks[index], taken); });
  };
  const std::vector<Task> wholes = heads_of_samples(problem);
  const auto work = [](const Task& task) { return std::ssize(task.blocks) * task.positions.size(); };
  int64_t all_work = 0;
  for (const Task& task : wholes) all_work += work(task);
  // Two sweeps can be cut finely and give the same bits, but the second repeats some of the first one's matmuls.
  const auto [of_one, of_two] = problem.scores != nullptr ? std::pair(4, 5) : std::pair(5, 7);
  if (wholes.empty() || of_one * work(wholes.front()) * thread_count() <= of_two * all_work) {
    return run(wholes, Gradients::kAll);
  }
  run(cut_by_queries(wholes, problem), Gradients::kOfQueries);
  run(cut_by_keys(wholes, problem), Gradients::kOfKeys);
}

}  // namespace gloam::kernels
