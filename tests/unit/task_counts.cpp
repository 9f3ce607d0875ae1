// Whether the kernels give each of 128 threads a task, at the sizes of GLM-5.2 and GLM-5.3-Flash. A small machine
// cannot show that by its speed. So this program replaces cpu/threads.cpp by a loop that counts its tasks and runs
// none, and its tensors have shapes but no memory.
#include <gtest/gtest.h>

#include "kernels/cpu/attention/decode_attention.h"
#include "kernels/cpu/attention/indexer.h"
#include "kernels/cpu/attention/sparse_attention.h"
#include "kernels/cpu/convolution.h"
#include "kernels/cpu/matmul_tasks.h"
#include "kernels/cpu/recurrence.h"
#include "kernels/cpu/rowwise.h"
#include "kernels/cpu/sinkhorn.h"
#include "kernels/cpu/streams.h"
#include "kernels/cpu/threads.h"

namespace gloam::kernels {
namespace {

constexpr int64_t kThreads = 128;
constexpr int64_t kTokens = 4096;  // of a micro-batch
constexpr int64_t kHeads = 64;
constexpr int64_t kSlots = 2048;
constexpr int64_t kContext = 32768;

using Runs = std::vector<Run>;

std::vector<int64_t> counts;

// The tasks of each parallel loop in turn.
template <typename Kernel>
std::vector<int64_t> loops_of(const Kernel& kernel) {
  counts.clear();
  kernel();
  return counts;
}

template <typename Kernel>
int64_t fewest_tasks(const Kernel& kernel) {
  const std::vector<int64_t> loops = loops_of(kernel);
  return loops.empty() ? 0 : std::ranges::min(loops);
}

Matrix matrix(int64_t rows, int64_t columns) { return float_matrix(nullptr, rows, columns, columns); }

Heads heads(int64_t tokens, int64_t count, int64_t width) {
  return {nullptr, Element::kFloat32, tokens, count, width, count * width, width};
}

Matmul product(const Matrix& left, const Matrix& right) { return {matrix(left.rows, right.columns), {{left, right}}}; }

int64_t tasks_of(const std::vector<Matmul>& matmuls) {
  return fewest_tasks([&] { run_matmuls(matmuls); });
}

// Every query takes every second one of the first positions.
std::vector<int32_t> selection_for(int64_t queries) {
  std::vector<int32_t> positions(queries * kSlots);
  for (int64_t index = 0; index < std::ssize(positions); ++index) {
    positions[index] = static_cast<int32_t>(index % kSlots * 2);
  }
  return positions;
}

// Inputs and outputs: attention's projections, the router, a dense MLP, an expert and the head.
constexpr auto kWeights = std::to_array<std::pair<int64_t, int64_t>>({{6144, 2048},
                                                                      {2048, 16384},
                                                                      {6144, 576},
                                                                      {512, 28672},
                                                                      {16384, 6144},
                                                                      {6144, 256},
                                                                      {6144, 12288},
                                                                      {2048, 6144},
                                                                      {6144, 154880}});

TEST(Tasks, Projections) {
  for (const auto& [inner, outer] : kWeights) {
    SCOPED_TRACE(std::to_string(inner) + " to " + std::to_string(outer));
    const Matrix weight = matrix(outer, inner);
    for (const int64_t tokens : {int64_t{1}, int64_t{16}, kTokens}) {
      EXPECT_GE(tasks_of({product(matrix(tokens, inner), weight.transposed())}), kThreads) << tokens << " tokens";
    }
    EXPECT_GE(tasks_of({product(matrix(kTokens, outer), weight)}), kThreads);
    EXPECT_GE(tasks_of({product(matrix(kTokens, outer).transposed(), matrix(kTokens, inner))}), kThreads);
  }
}

TEST(Tasks, EachThreadStartsWithAnEvenShareOfAMatmul) {
  for (const auto& [inner, outer] : kWeights) {
    SCOPED_TRACE(std::to_string(inner) + " to " + std::to_string(outer));
    const std::vector matmuls{product(matrix(kTokens, inner), matrix(outer, inner).transposed())};
    const MatmulPlan plan = plan_tasks(matmuls);
    EXPECT_LE(std::ssize(plan.stretches), kThreads);
    int64_t next_task = 0;
    int64_t all_outputs = 0;
    for (const Range stretch : plan.stretches) {
      EXPECT_EQ(stretch.begin, std::exchange(next_task, stretch.end));
      int64_t outputs = 0;
      for (const MatmulTask& task : std::span(plan.tasks).subspan(stretch.begin, stretch.size())) {
        outputs += task.rows.size() * task.columns.size();
      }
      EXPECT_LE(outputs, 2 * kTokens * outer / kThreads);
      all_outputs += outputs;
    }
    EXPECT_EQ(all_outputs, kTokens * outer);
  }
}

TEST(Tasks, AdaptersAndTheirGradients) {
  const Matrix low_rank = matrix(kTokens, 16);
  for (const auto& [inner, outer] : kWeights) {
    SCOPED_TRACE(std::to_string(inner) + " to " + std::to_string(outer));
    EXPECT_GE(tasks_of({product(matrix(kTokens, inner), matrix(16, inner).transposed())}), kThreads);
    EXPECT_GE(tasks_of({product(matrix(kTokens, outer).transposed(), low_rank),
                        product(low_rank.transposed(), matrix(kTokens, inner))}),
              kThreads);
  }
}

TEST(Tasks, ExpertsAndHeadsSideBySide) {
  const Matrix expert = matrix(2048, 6144).transposed();
  EXPECT_GE(tasks_of(std::vector(256, product(matrix(kTokens * 8 / 256, 6144), expert))), kThreads);
  EXPECT_GE(tasks_of(std::vector(8, product(matrix(1, 6144), expert))), kThreads);
  EXPECT_GE(tasks_of(std::vector(kHeads, product(matrix(1, 192), matrix(192, 512)))), kThreads);
}

TEST(Tasks, FlashAttention) {
  const Runs runs{{.rows = {0, kTokens}}};
  const Heads all = heads(kTokens, kHeads, 256);
  const FlashAttention problem{all, all, all, {runs, {}}, 1, all, heads(kTokens, kHeads, 2)};
  EXPECT_GE(fewest_tasks([&] { flash_attention(problem); }), kThreads);
  EXPECT_GE(fewest_tasks([&] { flash_attention_backward(problem, {all, all, all, all}); }), kThreads);
}

TEST(Tasks, SparseAttention) {
  const Runs runs{{.rows = {0, kTokens}, .position = kTokens}};
  const std::vector<int32_t> selection = selection_for(kTokens);
  const Heads latents = heads(kTokens, kHeads, 512);
  const Heads rope_parts = heads(kTokens, kHeads, 64);
  const Matrix keys = matrix(2 * kTokens, 576);
  const SparseAttention problem{
      latents, rope_parts, keys, {runs, {selection.data(), kSlots}}, 1, latents, heads(kTokens, kHeads, 2)};
  EXPECT_GE(fewest_tasks([&] { sparse_attention(problem); }), kThreads);
  EXPECT_GE(fewest_tasks([&] { sparse_attention_backward(problem, {latents, latents, rope_parts, keys}); }), kThreads);
}

// The loops after these merge or select, which is little work.
TEST(Tasks, OneSequenceInDecoding) {
  const Runs runs{{.rows = {0, 1}, .position = kContext - 1}};
  const std::vector<int32_t> selection = selection_for(1);
  const FlashAttention attention{
      heads(1, kHeads, 576), heads(kContext, 1, 576), heads(kContext, 1, 512), {runs, {selection.data(), kSlots}}, 1,
      heads(1, kHeads, 512), heads(1, kHeads, 2)};
  EXPECT_GE(loops_of([&] { decode_attention(attention); }).front(), kThreads);
  const Indexer indexer{heads(1, 32, 128), matrix(1, 32), matrix(kContext, 128), runs, kSlots};
  EXPECT_GE(loops_of([&] { select_keys(indexer); }).front(), kThreads);
}

TEST(Tasks, Indexer) {
  const Runs runs{{.rows = {0, kTokens}}};
  const Indexer problem{heads(kTokens, 32, 128), matrix(kTokens, 32), matrix(kTokens, 128), runs, kSlots};
  EXPECT_GE(fewest_tasks([&] { select_keys(problem); }), kThreads);
}

TEST(Tasks, Recurrence) {
  const auto inputs = [](int64_t tokens) {
    const Heads wide = heads(tokens, kHeads, 128);
    return RecurrenceInputs{wide, wide, wide, wide, heads(tokens, kHeads, 1)};
  };
  const Runs runs{{.rows = {0, kTokens}}};
  const std::vector<int64_t> slots{0};
  const Recurrence problem{inputs(kTokens), runs, heads(128, kHeads, 128), slots, heads(kTokens, kHeads, 128)};
  EXPECT_GE(fewest_tasks([&] { recur(problem); }), kThreads);
  EXPECT_GE(fewest_tasks([&] { recur_backward(problem, inputs(kTokens)); }), kThreads);
  EXPECT_GE(fewest_tasks([&] { recur_one_token(inputs(1), nullptr, slots, heads(1, kHeads, 128)); }), kThreads);
}

TEST(Tasks, PassesOverRows) {
  const Matrix latents = matrix(kTokens, 512);  // the narrowest
  const Matrix channels = matrix(kTokens, kHeads * 128);
  const Heads streams = heads(kTokens, 4, 4096);
  const std::vector<int64_t> loops = loops_of([&] {
    rms_norm(latents, nullptr, 0, latents);
    rms_norm_backward(latents, nullptr, 0, latents, latents, nullptr);
    swiglu(latents, latents, nullptr, 1, latents);
    gate({channels, nullptr, nullptr, 1, channels}, channels);
    rotate(heads(kTokens, 1, 576), {}, heads(kTokens, 1, 576));
    sum_rows(latents, nullptr, 1, latents);
    log_sum_exp(matrix(216, 154880), nullptr, nullptr);  // one chunk of the head
    convolve({channels, nullptr, matrix(5, channels.columns), channels});
    mix_streams({&streams, 1}, nullptr, streams);
    sinkhorn({nullptr, 4, kTokens, 39, 0}, nullptr);
  });
  ASSERT_EQ(loops.size(), 10);
  for (size_t index = 0; index < loops.size(); ++index) EXPECT_GE(loops[index], kThreads) << "in loop " << index;
}

}  // namespace

int64_t thread_count() { return kThreads; }

void parallel_stretches(std::span<const Range> stretches, const std::function<void(int64_t)>& /*task*/) {
  counts.push_back(0);
  for (const Range stretch : stretches) counts.back() += stretch.size();
}

}  // namespace gloam::kernels
