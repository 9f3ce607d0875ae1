#include <algorithm>
#include <functional>
#include <map>
#include <span>

#include "kernels/cuda/coded_matmul.h"
#include "kernels/cuda/dequantize.h"
#include "kernels/cuda/flash_attention/problems.h"
#include "kernels/cuda/indexer/loss.h"
#include "kernels/cuda/indexer/problems.h"
#include "kernels/cuda/kda/problems.h"
#include "kernels/cuda/rowwise/problems.h"
#include "kernels/cuda/sparse_attention/problems.h"
#include "mock_gpu/costs.h"

namespace gloam::mock {
namespace {

using namespace kernels::cuda;  // NOLINT(*-using-namespace): this file is a list of its problems

constexpr int64_t kNarrow = sizeof(BFloat16);
constexpr int64_t kWide = sizeof(float);

Cost work(int64_t multiply_adds, int64_t bytes) {
  return {2 * static_cast<double>(multiply_adds), static_cast<double>(bytes)};
}

int64_t size_of(const AnyRows& rows) {
  if (rows.data == nullptr) return 0;
  return rows.is_float32 ? kWide : kNarrow;
}

// One pass over each of these arrays.
Cost passes(const Extent& extent, std::initializer_list<AnyRows> arrays) {
  int64_t bytes = 0;
  for (const AnyRows& rows : arrays) bytes += extent.rows * extent.width * size_of(rows);
  return work(0, bytes);
}

Cost cost_of(const Dequantize& problem) {
  return work(0, int64_t{problem.matrices} * problem.rows * problem.columns * (1 + kNarrow));
}
Cost cost_of(const DecodeNibbles& problem) {
  const int64_t elements = int64_t{problem.matrices} * problem.rows * problem.columns;
  return work(0, elements / 2 + elements / problem.matrix.group_size * bytes_of(problem.matrix.scales.element) +
                     elements * kNarrow);
}
Cost cost_of(const CodedMatmul& problem) {
  const int64_t depth = problem.depth() + problem.rank;
  int64_t rows = 0;
  int64_t members = 0;
  for (int index = 0; index < problem.part_count; ++index) {
    rows += problem.parts[index].count;
    if (index == 0 || problem.parts[index].member != problem.parts[index - 1].member) ++members;
  }
  const int64_t codes = members * problem.depth() * problem.width();
  return work(rows * depth * problem.width(),
              (problem.code == Code::kFloat8 ? codes : codes / 2) + rows * (depth + problem.width()) * kNarrow);
}
Cost cost_of(const RmsNorm& problem) { return passes(problem.extent, {problem.x, problem.out}); }
Cost cost_of(const RmsNormBackward& problem) {
  return passes(problem.extent, {problem.x, problem.out_gradient, problem.x_gradient});
}
Cost cost_of(const RmsNormWeightGradient& problem) { return passes(problem.extent, {problem.x, problem.out_gradient}); }
Cost cost_of(const CopyHeads& problem) { return work(0, 2 * problem.tokens * problem.heads * problem.width * kNarrow); }
Cost cost_of(const SwiGlu& problem) { return passes(problem.extent, {problem.gate, problem.up, problem.out}); }
Cost cost_of(const SwiGluBackward& problem) {
  const SwiGlu& forward = problem.forward;
  return passes(forward.extent, {forward.gate, forward.up, forward.out, problem.gate_gradient, problem.up_gradient});
}
Cost cost_of(const Gate& problem) { return passes(problem.extent, {problem.x, problem.values, problem.out}); }
Cost cost_of(const GateBackward& problem) {
  const Gate& forward = problem.forward;
  return passes(forward.extent, {forward.x, forward.values, forward.out, problem.x_gradient, problem.value_gradients});
}
Cost dispatching(const Slots& rows) {
  return passes({rows.extent.rows * (rows.choices + 1), rows.extent.width}, {rows.slots});
}
Cost cost_of(const CopyToSlots& problem) { return dispatching(problem.rows); }
Cost cost_of(const SumOverSlots& problem) { return dispatching(problem.rows); }
Cost cost_of(const Rotate& problem) {
  return passes({problem.tokens, problem.heads * problem.width}, {problem.x, problem.out});
}
Cost cost_of(const Convolution& problem) { return passes(problem.extent, {problem.x, problem.out}); }
Cost cost_of(const ConvolutionTransposed& problem) { return cost_of(problem.linear); }
Cost cost_of(const ConvolutionBackward& problem) {
  Cost cost = passes(problem.forward.extent, {problem.forward.x, problem.forward.out, problem.sum_gradients});
  cost.bytes += passes(problem.forward.extent, {problem.sum_gradients}).bytes * (kTaps + 1) / kStripRows;
  return cost;
}

Cost mixing(const MixStreams& problem, int64_t passes_over_inputs) {
  const int64_t token_bytes =
      passes_over_inputs * (problem.inputs * size_of(problem.streams) + size_of(problem.extra)) +
      problem.outputs * size_of(problem.out);
  return work(0, problem.extent.rows * problem.extent.width * token_bytes);
}
Cost cost_of(const MixStreams& problem) { return mixing(problem, 1); }
Cost cost_of(const MixStreamsBackward& problem) { return mixing(problem.forward, 2); }
Cost cost_of(const Sinkhorn& problem) {
  return work(0, problem.tokens * problem.streams * (2 * problem.streams + problem.normalisations) * kWide);
}
Cost cost_of(const SinkhornBackward& problem) { return cost_of(problem.forward); }

// Of a query and a key that it attends to. A block multiplies kMostHeads rows, however few heads there are.
int64_t pairs_of(const SparseKeys& keys, int64_t queries) {
  int64_t pairs = 0;
  for (int64_t query = 0; query < queries; ++query) {
    pairs += keys.slots > 0 ? std::min(keys.slots, keys.spans[query].count) : keys.spans[query].count;
  }
  return pairs;
}
Cost cost_of(const SparseAttention& problem) {
  const int64_t pairs = pairs_of(problem.keys, problem.queries.count);
  const int64_t width = 2 * problem.keys.latent + problem.keys.rope_width;
  return work(pairs * kMostHeads * width,
              width * problem.queries.count * problem.queries.heads * kNarrow + pairs * kWide);
}
Cost cost_of(const SparseWeights& problem) {
  const int64_t pairs = pairs_of(problem.keys, problem.queries.count);
  const int64_t width = 2 * problem.keys.latent + problem.keys.rope_width;
  return work(pairs * kMostHeads * width,
              (width + problem.keys.latent) * problem.queries.count * problem.queries.heads * kNarrow +
                  pairs * (kNarrow * 2 * kMostHeads + kWide));
}
Cost cost_of(const SparseQueryGradients& problem) {
  const int64_t pairs = pairs_of(problem.keys, problem.queries);
  const int64_t width = problem.keys.latent + problem.keys.rope_width;
  return work(pairs * kMostHeads * width, (width * problem.queries * problem.heads + pairs * kMostHeads) * kNarrow);
}
Cost cost_of(const SumByKey& problem) {
  return work(0, (problem.queries * problem.rows.token_stride + int64_t{problem.keys} * problem.queries) * kNarrow +
                     2 * kWide * problem.keys * problem.width);
}

// A query and a key that it sees take `multiply_adds` in each head.
Cost by_pair(const flash::Inputs& inputs, std::span<const flash::Queries> runs, int64_t multiply_adds) {
  int64_t queries = 0;
  int64_t pairs = 0;
  for (const flash::Queries& run : runs) {
    queries += run.count;
    pairs += run.count * (2 * int64_t{run.position} + run.count + 1) / 2;
  }
  return work(pairs * inputs.heads * multiply_adds,
              queries * (inputs.heads + inputs.key_heads) * (inputs.key_width + inputs.value_width) * kNarrow);
}
Cost cost_of(const flash::Attention& problem) {
  const flash::Inputs& inputs = problem.inputs;
  return by_pair(inputs, std::span(problem.parts.list, problem.parts.count), inputs.key_width + inputs.value_width);
}
Cost cost_of(const flash::QueryGradients& problem) {
  const flash::Inputs& inputs = problem.inputs;
  return by_pair(inputs, std::span(problem.parts.list, problem.parts.count), 2 * inputs.key_width + inputs.value_width);
}
Cost cost_of(const flash::KeyGradients& problem) {
  int runs = 0;
  for (const flash::Keys& keys : std::span(problem.parts.list, problem.parts.count)) {
    runs = std::max(runs, keys.first_run + keys.runs);
  }
  const flash::Inputs& inputs = problem.inputs;
  return by_pair(inputs, std::span(problem.runs, runs), int64_t{2} * (inputs.key_width + inputs.value_width));
}

int64_t scores_of(const ScoredGroups& batch) {
  int64_t scores = 0;
  for (int64_t index = 0; index < batch.count; ++index) {
    const int64_t keys = batch.groups[index].keys.count;
    if (keys > batch.slots) scores += keys * batch.group_size;
  }
  return scores;
}
Cost cost_of(const IndexerScores& problem) {
  const int64_t scores = scores_of(problem.batch);
  const int64_t query = int64_t{problem.heads} * problem.width;
  return work(scores * query, scores * kWide + problem.batch.count * problem.batch.group_size * query * kNarrow);
}
Cost cost_of(const IndexerTopK& problem) {
  return work(
      0, (scores_of(problem.batch) + problem.batch.count * problem.batch.group_size * problem.batch.slots) * kWide);
}

Cost cost_of(const IndexerLoss& problem) {
  return work(0, problem.queries *
                     (2 * problem.logits.token_stride * kWide + problem.dots.token_stride * (2 * kWide + kNarrow)));
}

// A token of one head takes `multiply_adds` and `bytes`.
Cost by_token(const kda::Sizes& sizes, int64_t multiply_adds, int64_t bytes) {
  const int64_t tokens = sizes.chunks * kda::kChunkTokens * sizes.heads;
  return work(tokens * multiply_adds, tokens * bytes);
}
constexpr int64_t kChunk = kda::kChunkTokens;
constexpr int64_t kKey = kda::kKeyWidth;
constexpr int64_t kInputBytes = kKey * (2 * kNarrow + kWide);
constexpr int64_t kPreparedBytes = (3 * kKey + 2 * kChunk) * kNarrow;
int64_t scan_multiply_adds(const kda::Sizes& sizes) { return (3 * kKey + 2 * kChunk) * sizes.value_width; }
int64_t snapshot_bytes(const kda::Sizes& sizes) { return kKey * sizes.value_width * kNarrow / kChunk; }

Cost cost_of(const kda::Prepare& problem) {
  return by_token(problem.sizes, kChunk * (2 * kKey + kChunk), kInputBytes + kPreparedBytes);
}
Cost cost_of(const kda::Scan& problem) {
  const int64_t width = problem.sizes.value_width;
  const int64_t written = problem.out.data != nullptr ? width * kWide : width * kNarrow + snapshot_bytes(problem.sizes);
  return by_token(problem.sizes, scan_multiply_adds(problem.sizes), kPreparedBytes + width * kNarrow + written);
}
Cost cost_of(const kda::ScanBackward& problem) {
  return by_token(problem.sizes, scan_multiply_adds(problem.sizes),
                  kPreparedBytes + 3 * problem.sizes.value_width * kNarrow + snapshot_bytes(problem.sizes));
}
Cost cost_of(const kda::Gradients& problem) {
  return by_token(problem.sizes, scan_multiply_adds(problem.sizes) + 4 * kChunk * kKey,
                  2 * kInputBytes + 3 * problem.sizes.value_width * kNarrow + 2 * snapshot_bytes(problem.sizes));
}

template <typename... Problems>
std::map<std::string_view, std::function<Cost(const void*)>> costs_of() {
  return {{Problems::kName, [](const void* problem) { return cost_of(*static_cast<const Problems*>(problem)); }}...};
}

}  // namespace

Cost cost_of_kernel(std::string_view problem_name, const void* problem) {
  static const auto kCosts =
      costs_of<Dequantize, DecodeNibbles, CodedMatmul, CopyHeads, flash::Attention, flash::QueryGradients,
               flash::KeyGradients, RmsNorm, RmsNormBackward, RmsNormWeightGradient, SwiGlu, SwiGluBackward, Gate,
               GateBackward, CopyToSlots, SumOverSlots, Rotate, Convolution, ConvolutionBackward, ConvolutionTransposed,
               MixStreams, MixStreamsBackward, Sinkhorn, SinkhornBackward, SparseAttention, SparseWeights,
               SparseQueryGradients, SumByKey, IndexerScores, IndexerTopK, IndexerLoss, kda::Prepare, kda::Scan,
               kda::ScanBackward, kda::Gradients>();
  const auto found = kCosts.find(problem_name);
  TORCH_CHECK(found != kCosts.end(), "the trace knows no cost of ", problem_name, ". Add it to ", __FILE__);
  return found->second(problem);
}

}  // namespace gloam::mock
