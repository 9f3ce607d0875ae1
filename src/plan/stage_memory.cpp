#include <bit>
#include <set>

#include "ops/gpu/grouped_matmul.h"
#include "optim/offloaded_state.h"
#include "plan/stage.h"

namespace gloam {
namespace {

constexpr double kMebibyte = 1 << 20U;

// The program with LibTorch, and what it keeps about each tensor that a model declares.
constexpr double kProgramBytes = 140 * kMebibyte;
constexpr double kBytesPerTensor = 2048;
// These are allowances: the CUDA context with its libraries' workspaces, NCCL's buffers for a group of ranks, the
// context on the host, and the buffers that offloaded tensors pass through.
constexpr double kGpuContextBytes = 1536 * kMebibyte;
constexpr double kGpuGroupBytes = 384 * kMebibyte;
constexpr double kGpuHostBytes = 2048 * kMebibyte;
constexpr double kPinnedBytes = 256 * kMebibyte;

// Of an offloaded optimizer's state, on the device at a time.
constexpr double kVisitingStateBytes = 2 * sizeof(float) * kElementsPerVisit;

// Freed blocks leave gaps that later ones do not quite fill.
constexpr double kFragmentation = 1.05;

}  // namespace

// Of one pass through a unit: all that its backward pass reads, and what recomputation starts from.
double Estimator::Stage::graph_bytes(const Footprint& layer) const {
  return rows_ * (layer.kept * split_ + layer.kept_whole) + (mesh_.context > 1 ? micro_batch_tokens_ * layer.keys : 0);
}

double Estimator::Stage::input_bytes(const Footprint& layer) const {
  return rows_ * (stream_bytes() * resident_ + layer.choices);
}

double Estimator::Stage::kept_bytes(int64_t unit) const {
  if (unit == 0) return 0;
  const Footprint& layer = footprint(unit);
  const double passes = real(std::max<int64_t>(model_.mtp_steps(), 1));
  if (!is_layer(unit)) return passes * (graph_bytes(layer) + input_bytes(layer) + 2 * rows_ * hidden_bytes());
  if (offload_.activations) return 0;
  return input_bytes(layer) + (recomputes() ? rows_ * memo(unit, layer).bytes * split_ : graph_bytes(layer));
}

double Estimator::Stage::temporary_bytes(int64_t unit) const {
  const Footprint& layer = footprint(unit);
  const Share& weights = shares_[unit - units_.begin];
  double bytes = rows_ * ((layer.passing + estimator_.dropout_bytes_) * split_ + stream_bytes() * resident_);
  // The keys' gradients, and the buffer of the exchange.
  if (mesh_.context > 1) bytes += 2 * micro_batch_tokens_ * layer.keys;
  if (is_layer(unit) && recomputes()) bytes += graph_bytes(layer) - rows_ * memo(unit, layer).bytes * split_;
  if (is_layer(unit) && offload_.activations) bytes += 2 * input_bytes(layer);  // its own, and the next one's
  if (unit == model_.head_unit()) {
    const int64_t vocabulary = ceil_div(model_.config().size("vocab_size"), mesh_.tensor);
    const double logits = std::min(rows_ * real(vocabulary), real(ops::most_logits_at_once(vocabulary, layout_.gpu)));
    // A GPU normalises them into a copy, and a CPU may round their gradient into one.
    const double rounded = shape_.type == at::kFloat ? 0 : shape_.bytes_of(1);
    bytes += logits * (kFloatBytes + (layout_.gpu ? kFloatBytes : rounded));
  }
  // The other micro-batches' gradients.
  if (offload_.base) bytes += (in_flight_ - 1) * rows_ * stream_bytes() * resident_;
  bytes += scratch_bytes(unit);
  return std::max(bytes, weights.gathered) + weights.gathered + gathered_ahead(unit) + weights.in_transit;
}

// What one of a GPU's matmuls or kernels needs. A slab has two of the experts' three kinds of matrix.
double Estimator::Stage::scratch_bytes(int64_t unit) const {
  if (!layout_.gpu) return 0;
  const Unit& parameters = estimator_.units_[unit];
  if (layout_.execution.type == at::kFloat) return parameters.largest_rounded * kFloatBytes;
  const double experts = parameters.rounded_experts * largest_share(estimator_.experts_, mesh_.expert);
  const double slab = std::min(shape_.bytes_of(1) * experts * 2 / 3, real(ops::kLeastSlabBytes));
  return std::max({slab, shape_.bytes_of(1) * parameters.largest_rounded * split_, footprint(unit).scratch}) +
         factor_bytes();
}

// The copies of the adapters that a step keeps: see ops::FactorCache.
double Estimator::Stage::factor_bytes() const {
  double elements = 0;
  for (int64_t unit = units_.begin; unit < units_.end && mesh_.zero < 3; ++unit) {
    const Unit& parameters = estimator_.units_[unit];
    elements += parameters.factors + parameters.routed_factors * largest_share(estimator_.experts_, mesh_.expert);
  }
  return shape_.bytes_of(1) * elements;
}

// A GPU gathers the weights of the unit that goes backward next. After the first unit, the second goes forward.
double Estimator::Stage::gathered_ahead(int64_t unit) const {
  const int64_t next = unit > units_.begin ? unit - 1 : unit + 1;
  return layout_.gpu && units_.contains(next) ? shares_[next - units_.begin].gathered : 0;
}

// Two neighbouring units are on the device at a time.
double Estimator::Stage::frozen_bytes() const {
  double window = 0;
  for (size_t unit = 0; unit < shares_.size(); ++unit) {
    window = std::max(window, shares_[unit].streamed + (unit > 0 ? shares_[unit - 1].streamed : 0));
  }
  return sum_of(&Share::frozen) - sum_of(&Share::streamed) + window;
}

// No gradient exists yet, and the activations are the cache of keys, with its spare rows: see KvCache.
RankMemory Estimator::Stage::while_sampling(RankMemory weights) const {
  constexpr double kSpareRows = 1.25;
  const Workload& workload = estimator_.workload_;
  if (workload.in_flight == 0) return {};
  const double answers =
      real(std::min(ceil_div(workload.in_flight, layout_.data_ranks() * mesh_.context), workload.in_flight_on_replica));
  weights.activations = weights.gradients = 0;
  for (int64_t unit = units_.begin; unit < units_.end; ++unit) {
    const Footprint& layer = footprint(unit);
    weights.activations += answers * (kSpareRows * real(workload.typical) * layer.keys + layer.state * split_);
    weights.temporaries = std::max(weights.temporaries, rows_ * layer.passing * split_ + scratch_bytes(unit));
  }
  return weights;
}

// Follows a backward pass, in which gradients come as activations go.
RankMemory Estimator::Stage::fullest_moment() const {
  RankMemory now{.frozen = frozen_bytes(),
                 .trained = sum_of(&Share::trained),
                 .optimizer = std::min(sum_of(&Share::state), offload_.optimizer ? kVisitingStateBytes : HUGE_VAL),
                 .program = layout_.gpu ? gpu_program_bytes() : program_bytes()};
  // Earlier micro-batches have left their gradients, unless all micro-batches take a unit together.
  const bool accumulates = micro_batches_ > 1 && !offload_.base;
  const auto waiting = [&](const Share& unit) {
    return unit.gathered > 0 ? unit.shard_gradients : unit.slice_gradients;
  };
  for (int64_t unit = units_.begin; unit < units_.end; ++unit) {
    now.activations += kFragmentation * in_flight_ * kept_bytes(unit);
    if (accumulates) now.gradients += waiting(shares_[unit - units_.begin]);
  }
  RankMemory fullest = while_sampling(now);
  for (int64_t unit = units_.end - 1; unit >= units_.begin; --unit) {
    const Share& own = shares_[unit - units_.begin];
    now.gradients += own.slice_gradients;
    now.temporaries = kFragmentation * temporary_bytes(unit);
    now.scratch = scratch_bytes(unit);
    if (now.total() > fullest.total()) fullest = now;
    now.gradients += (accumulates ? 0 : own.shard_gradients) - own.slice_gradients;
    now.activations -= kFragmentation * (offload_.base ? in_flight_ : 1) * kept_bytes(unit);
  }
  return fullest;
}

// A group is the ranks a multiple of one number apart, within a block of another: see parallel/mesh.cpp.
double Estimator::Stage::gpu_program_bytes() const {
  const int64_t stage = layout_.stage_ranks();
  const std::set<std::pair<int64_t, int64_t>> groups{
      {1, mesh_.tensor},     {mesh_.tensor, mesh_.tensor * mesh_.context},
      {1, mesh_.expert},     {1, stage},
      {mesh_.tensor, stage}, {mesh_.expert, stage},
      {stage, layout_.ranks}};
  return kGpuContextBytes +
         kGpuGroupBytes * real(std::ranges::count_if(groups, [](auto group) { return group.first < group.second; }));
}

double Estimator::Stage::program_bytes() const {
  return kProgramBytes + kBytesPerTensor * real(std::ssize(model_.registry().parameters));
}

double Estimator::Stage::offloaded_inputs() const {
  double bytes = 0;
  for (int64_t unit = units_.begin; offload_.activations && unit < units_.end; ++unit) {
    if (is_layer(unit)) bytes += input_bytes(footprint(unit));
  }
  return bytes;
}

// LibTorch rounds each block of pinned memory up to a power of two.
double Estimator::Stage::pinned_overhead() const {
  const double hidden = rows_ * stream_bytes() * resident_;
  return static_cast<double>(std::bit_ceil(static_cast<uint64_t>(hidden))) / hidden;
}

// Of those ranks of this stage that share a machine.
HostMemory Estimator::Stage::host_memory() const {
  if (!layout_.gpu) return {};
  const int64_t ranks = std::min(layout_.stage_ranks(), layout_.ranks_on_machine);
  double frozen = 0;
  for (int64_t unit = units_.begin; offload_.base && unit < units_.end; ++unit) {
    const Unit& parameters = estimator_.units_[unit];
    frozen += parameters.whole.streamed + parameters.whole.scales +
              parameters.split.streamed * std::min(1.0, real(ranks) / real(mesh_.tensor)) +
              (parameters.routed.streamed + parameters.routed.scales) * std::min(1.0, real(ranks) / real(mesh_.expert));
  }
  return {.frozen = frozen,
          .activations = real(ranks) * in_flight_ * offloaded_inputs() * pinned_overhead(),
          .optimizer = offload_.optimizer ? real(ranks) * sum_of(&Share::state) : 0,
          .program = real(ranks) * (program_bytes() + kGpuHostBytes + (offload_.base ? kPinnedBytes : 0))};
}

}  // namespace gloam
