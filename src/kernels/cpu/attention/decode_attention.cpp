// The block of vectors is the heads that share a key head. Keys are read once, a chunk at a time, into a table that
// stays in the cache.
//
// A few sequences would make too few tasks for a large machine. Their heads are then cut into groups, and their keys
// into spans whose results are merged. The cuts change the order of sums, and so go by the shapes alone.
#include "kernels/cpu/attention/decode_attention.h"

#include <array>
#include <cmath>
#include <numeric>

#include "kernels/cpu/attention/attention_block.h"
#include "kernels/cpu/threads.h"

namespace gloam::kernels {
namespace {

constexpr int64_t kEnoughTasks = 128;
constexpr int64_t kFewestSpanKeys = 64;

// Some heads of one sequence, which share a key head.
struct Group {
  Run run;
  int64_t key_head;
  Range heads;
  Range tasks;

  Matrix own(const Heads& tensor) const { return tensor.token(run.rows.begin).row_block(heads); }
};

struct Task {
  int64_t group;
  Range slots;
};

struct Plan {
  std::vector<Group> groups;
  std::vector<Task> tasks;
  int64_t most_heads;
};

Plan plan_tasks(const FlashAttention& problem) {
  std::vector<Run> runs(problem.visibility.runs.begin(), problem.visibility.runs.end());
  std::ranges::sort(runs, std::greater{}, &Run::position);
  const int64_t sharers = problem.queries.heads / problem.keys.heads;
  const int64_t wholes = std::ssize(runs) * problem.keys.heads;
  Plan plan{{}, {}, wholes < kEnoughTasks ? std::min(kPadding, sharers) : sharers};
  for (const Run& run : runs) {
    const Selection selection = problem.visibility.selection;
    const int64_t keys = selection ? std::ssize(selection.of(run.rows.begin)) : run.reach();
    const int64_t wanted = ceil_div(kEnoughTasks, wholes * ceil_div(sharers, plan.most_heads));
    const int64_t spans = std::clamp<int64_t>(keys / kFewestSpanKeys, 1, wanted);
    for (int64_t key_head = 0; key_head < problem.keys.heads; ++key_head) {
      for (const Range heads : pieces(Range{key_head, key_head + 1}.scaled(sharers), plan.most_heads)) {
        const int64_t first = std::ssize(plan.tasks);
        for (int64_t span = 0; span < spans; ++span) {
          plan.tasks.push_back({std::ssize(plan.groups), share(keys, spans, span)});
        }
        plan.groups.push_back({run, key_head, heads, {first, first + spans}});
      }
    }
  }
  return plan;
}

void attend(const FlashAttention& problem, const Group& group, Range slots, const Matrix& out,
            const Matrix& statistics) {
  thread_local AttentionForward attention;
  thread_local Scratch storage;
  const bool are_latents = problem.values.data == problem.keys.data;
  const KeyLayout layout =
      KeyLayout::of(problem.keys.width, are_latents ? 0 : problem.keys.width, problem.values.width, problem.may_round);
  float* table = storage.reserve(kChunkKeys * layout.stride());
  // Padding is multiplied too, and could hold subnormal numbers, which are slow.
  if (layout.key_width % kPadding != 0 || layout.value_width % kPadding != 0) {
    std::fill_n(table, kChunkKeys * layout.stride(), 0.0F);
  }
  const auto load = [&](Range positions, int64_t table_row) {
    const Range rows = positions.shifted(group.run.first_key);
    float* to = table + table_row * layout.stride();
    layout.fill(problem.keys.head(group.key_head).row_block(rows), to, 0);
    if (!are_latents) layout.fill(problem.values.head(group.key_head).row_block(rows), to, layout.value_offset);
  };
  std::array<int32_t, kChunkKeys> table_rows{};
  std::iota(table_rows.begin(), table_rows.end(), 0);  // NOLINT(modernize-use-ranges): ranges::iota is C++23

  const Selection selection = problem.visibility.selection;
  const auto selected = selection ? selection.of(group.run.rows.begin) : std::span<const int32_t>();
  attention.begin(layout, {group.own(problem.queries)}, problem.scale);
  for (const Range chunk : pieces(slots, kChunkKeys)) {
    if (!selection) load(chunk, 0);
    for (int64_t slot = chunk.begin; selection && slot < chunk.end; ++slot) {
      load({selected[slot], selected[slot] + 1}, slot - chunk.begin);
    }
    attention.attend({{table, std::span(table_rows).first(chunk.size())}});
  }
  attention.finish(out, statistics);
}

// spans: [tasks, heads, the output and then its two statistics]. A span counts by its share of the softmax's sum.
void merge(const FlashAttention& problem, const Group& group, int64_t head, const Heads& spans) {
  const int64_t width = problem.out.width;
  const Matrix own = spans.head(head).row_block(group.tasks);
  const auto row = [&](int64_t span) { return static_cast<const float*>(own.address(span, 0)); };
  std::vector<float> weights(own.rows);
  float peak = row(0)[width + 1];
  for (int64_t span = 0; span < own.rows; ++span) {
    weights[span] = row(span)[width];
    peak = std::max(peak, row(span)[width + 1]);
  }
  const std::array statistics{simd().log_sum_exp(weights.data(), own.rows, nullptr), peak};
  simd().exp_shifted(weights.data(), own.rows, statistics[0]);
  std::vector<float> sum(width);
  multiply_tiles({weights.data(), 0}, unpacked({row(0), own.row_stride}), {sum.data(), 0}, {1, own.rows, width},
                 Write::kReplace);
  write_rows(sum.data(), 0, group.own(problem.out).row_block({head, head + 1}));
  write_rows(statistics.data(), 0, group.own(problem.statistics).row_block({head, head + 1}));
}

}  // namespace

void decode_attention(const FlashAttention& problem) {
  const Plan plan = plan_tasks(problem);
  const int64_t count = std::ssize(plan.tasks);
  const bool merges = count > std::ssize(plan.groups);
  const int64_t width = problem.out.width;
  const int64_t stride = round_up(width + 2, kPadding);
  std::vector<float> storage(merges ? count * plan.most_heads * stride : 0);
  const Heads spans{storage.data(), Element::kFloat32,        count, plan.most_heads,
                    width + 2,      plan.most_heads * stride, stride};
  parallel_for(count, [&](int64_t index) {
    const auto [group_index, slots] = plan.tasks[index];
    const Group& group = plan.groups[group_index];
    if (group.tasks.size() == 1) {
      return attend(problem, group, slots, group.own(problem.out), group.own(problem.statistics));
    }
    const Matrix own = spans.token(index).row_block({0, group.heads.size()});
    attend(problem, group, slots, own.column_block({0, width}), own.column_block({width, width + 2}));
  });
  if (!merges) return;
  parallel_for(std::ssize(plan.groups) * plan.most_heads, [&](int64_t index) {
    const Group& group = plan.groups[index / plan.most_heads];
    const int64_t head = index % plan.most_heads;
    if (group.tasks.size() > 1 && head < group.heads.size()) merge(problem, group, head, spans);
  });
}

}  // namespace gloam::kernels
