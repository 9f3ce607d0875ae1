#include "plan/estimate.h"

#include <bit>
#include <set>
#include <unordered_map>

#include "formats/schemes.h"
#include "model/layers/router.h"
#include "ops/gpu/grouped_matmul.h"
#include "plan/micro_batch_size.h"

namespace gloam {
namespace {

constexpr double kFloatBytes = sizeof(float);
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

// Of an offloaded optimizer's state, on the device at a time: see optim/optimizer.cpp.
constexpr double kVisitingStateBytes = 256 * kMebibyte;

// Freed blocks leave gaps that later ones do not quite fill.
constexpr double kFragmentation = 1.05;

// How many multiply-adds a device does in the time that a byte takes. Only their orders of magnitude matter.
struct Balance {
  double weight;  // read, and widened if need be
  double within_machine;
  double between_machines;
  double host;
};
constexpr Balance kCpuBalance{.weight = 5, .within_machine = 20, .between_machines = 50, .host = 0};
constexpr Balance kGpuBalance{.weight = 300, .within_machine = 1000, .between_machines = 8000, .host = 8000};

double real(int64_t value) { return static_cast<double>(value); }

// The largest of even shares of so many things.
double largest_share(int64_t things, int64_t ranks) { return real(ceil_div(things, ranks)) / real(things); }

// The part of a tensor that a rank sends for it to be gathered or scattered.
double others(int64_t ranks) { return real(ranks - 1) / real(ranks); }

// One rank's part of some parameters, in bytes.
struct Share {
  double streamed = 0;
  double frozen = 0;  // the streamed ones included
  double trained = 0;
  double state = 0;
  double slice_gradients = 0;  // before they are reduced
  double shard_gradients = 0;
  double gathered = 0;  // under --zero 3, while their unit runs
  double in_transit = 0;
  double sent_once = 0;
  double sent_each_micro_batch = 0;
};

}  // namespace

// The first rank of a pipeline stage, which is the fullest where shares are uneven.
class Estimator::Stage {
 public:
  Stage(const Estimator& estimator, const Layout& layout, int64_t stage, std::optional<int64_t> full_micro_batch)
      : estimator_(estimator),
        model_(*estimator.model_),
        layout_(layout),
        mesh_(layout.mesh),
        offload_(layout.execution.offload),
        units_(share(model_.layers(), mesh_.pipeline, stage).shifted(1)),
        shape_{estimator.workload_.longest,
               layout.execution.type,
               layout.execution.attention,
               layout.gpu,
               mesh_.expert > 1,
               layout.execution.recompute == Recompute::kNested},
        split_(largest_share(estimator.granules_, mesh_.tensor)),
        resident_(mesh_.sequence_parallel ? 1 / real(mesh_.tensor) : 1) {
    if (stage == 0) --units_.begin;
    if (stage == mesh_.pipeline - 1) ++units_.end;
    const Workload& workload = estimator.workload_;
    const int64_t samples = ceil_div(workload.samples, layout.data_ranks());
    int64_t step_tokens = workload.longest + (samples - 1) * workload.typical;
    const int64_t room = micro_batch_tokens(layout.execution, model_, mesh_.context);
    const int64_t packed = step_tokens <= room ? step_tokens : room / workload.typical * workload.typical;
    const int64_t tokens = std::max(workload.longest, full_micro_batch.value_or(packed));
    // A step that can be longer still has a second micro-batch, which runs beside the gradients of the first.
    if (full_micro_batch) step_tokens = std::max(step_tokens, tokens + (tokens < samples * workload.longest ? 1 : 0));
    micro_batches_ = real(ceil_div(step_tokens, tokens));
    micro_batch_tokens_ = real(tokens);
    rows_ = micro_batch_tokens_ / real(mesh_.context);
    shape_.rows = ceil_div(tokens, mesh_.context * mesh_.tensor);
    step_rows_ = real(step_tokens) / real(mesh_.context);
    in_flight_ = std::min(step_rows_ / rows_, offload_.base ? micro_batches_ : real(mesh_.pipeline - stage));
    for (int64_t unit = units_.begin; unit < units_.end; ++unit) {
      shares_.push_back(share_of(unit));
      footprints_.push_back(footprint_of(unit));
    }
  }

  Estimate estimate() const {
    Estimate result{fullest_moment(), host_memory(), traffic(), 0};
    result.cost = cost(result.traffic);
    return result;
  }

 private:
  bool recomputes() const { return layout_.execution.recompute != Recompute::kNone; }
  // Of a layer's forward pass. A mixer is taken to be half of that.
  double repeats() const { return (recomputes() ? 1 : 0) + (shape_.nested ? 0.5 : 0); }
  Footprint::Memo memo(int64_t unit) const {
    return is_layer(unit) && layout_.execution.recompute == Recompute::kPartial ? footprint(unit).memo
                                                                                : Footprint::Memo();
  }
  bool is_layer(int64_t unit) const { return 0 < unit && unit < model_.head_unit(); }
  double hidden_bytes() const { return shape_.bytes_of(estimator_.hidden_size_); }
  double stream_bytes() const { return hidden_bytes() * real(model_.decoder().embedding.streams()); }

  const Footprint& footprint(int64_t unit) const { return footprints_[unit - units_.begin]; }

  // The head's unit has a layer too, if the MTP block is in use.
  Footprint footprint_of(int64_t unit) const {
    MicroBatchShape shape = shape_;
    shape.nested &= is_layer(unit);
    return 0 < unit && unit <= model_.layers_in_use() ? model_.layer(unit - 1).footprint(shape) : Footprint();
  }

  double sum_of(double Share::* part) const {
    double sum = 0;
    for (const Share& unit : shares_) sum += unit.*part;
    return sum;
  }

  void add(Share& sum, const Holding& holding, double part, int64_t replicas, bool tied = false) const {
    const bool shards_weights = mesh_.zero == 3 && replicas > 1 && !tied;
    const double shard = mesh_.zero > 0 ? 1 / real(replicas) : 1;
    const double streamed = offload_.base && !tied ? holding.streamed * part : 0;
    const double frozen = (holding.streamed + holding.resident) * part - streamed;
    const double trained = holding.trained * part * kFloatBytes;
    sum.streamed += streamed + (offload_.base ? holding.scales * part : 0);
    sum.frozen += streamed + holding.scales * part + frozen * (shards_weights ? shard : 1);
    sum.trained += trained * (shards_weights ? shard : 1);
    sum.state += holding.state * part * kFloatBytes * shard;
    sum.slice_gradients += trained;
    sum.shard_gradients += trained * shard;
    if (replicas > 1) sum.in_transit += trained * (mesh_.zero > 0 ? 2 : 1);
    if (shards_weights) {
      sum.gathered += frozen + trained;
      sum.sent_each_micro_batch += (2 * (frozen + trained) + trained) * others(replicas);
    } else {
      sum.sent_once += 2 * trained * others(replicas);
    }
  }

  Share share_of(int64_t unit) const {
    const Unit& parameters = estimator_.units_[unit];
    const int64_t ranks = layout_.stage_ranks();
    Share sum;
    add(sum, parameters.whole, 1, ranks);
    add(sum, parameters.split, split_, ranks / mesh_.tensor);
    add(sum, parameters.routed, largest_share(estimator_.experts_, mesh_.expert), ranks / mesh_.expert);
    // Its gradient begins at the head, if this stage has that.
    if (unit == (units_.contains(model_.head_unit()) ? model_.head_unit() : 0)) {
      add(sum, estimator_.tied_, split_, ranks / mesh_.tensor * (mesh_.pipeline > 1 ? 2 : 1), /*tied=*/true);
    }
    return sum;
  }

  // Of one pass through a unit: all that its backward pass reads, and what recomputation starts from.
  double graph_bytes(const Footprint& layer) const {
    return rows_ * (layer.kept * split_ + layer.kept_whole) +
           (mesh_.context > 1 ? micro_batch_tokens_ * layer.keys : 0);
  }
  double input_bytes(const Footprint& layer) const { return rows_ * (stream_bytes() * resident_ + layer.choices); }

  double kept_bytes(int64_t unit) const {
    if (unit == 0) return 0;
    const Footprint& layer = footprint(unit);
    const double passes = real(std::max<int64_t>(model_.mtp_steps(), 1));
    if (!is_layer(unit)) return passes * (graph_bytes(layer) + input_bytes(layer) + 2 * rows_ * hidden_bytes());
    if (offload_.activations) return 0;
    return input_bytes(layer) + (recomputes() ? rows_ * memo(unit).bytes * split_ : graph_bytes(layer));
  }

  double temporary_bytes(int64_t unit) const {
    const Footprint& layer = footprint(unit);
    const Share& weights = shares_[unit - units_.begin];
    double bytes = rows_ * (layer.passing * split_ + stream_bytes() * resident_);
    // The keys' gradients, and the buffer of the exchange.
    if (mesh_.context > 1) bytes += 2 * micro_batch_tokens_ * layer.keys;
    if (is_layer(unit) && recomputes()) bytes += graph_bytes(layer) - rows_ * memo(unit).bytes * split_;
    if (is_layer(unit) && offload_.activations) bytes += 2 * input_bytes(layer);  // its own, and the next one's
    if (unit == model_.head_unit()) {
      const int64_t vocabulary = ceil_div(model_.config().size("vocab_size"), mesh_.tensor);
      const double logits = std::min(rows_ * real(vocabulary), real(ops::most_logits_at_once(vocabulary, layout_.gpu)));
      bytes += logits * kFloatBytes * (layout_.gpu ? 2 : 1);  // a GPU normalises them into a copy
    }
    // The other micro-batches' gradients.
    if (offload_.base) bytes += (in_flight_ - 1) * rows_ * stream_bytes() * resident_;
    bytes += scratch_bytes(unit);
    return std::max(bytes, weights.gathered) + weights.gathered + gathered_ahead(unit) + weights.in_transit;
  }

  // What one of a GPU's matmuls or kernels needs. A slab has two of the experts' three kinds of matrix.
  double scratch_bytes(int64_t unit) const {
    if (!layout_.gpu) return 0;
    const Unit& parameters = estimator_.units_[unit];
    if (layout_.execution.type == at::kFloat) return parameters.largest_rounded * kFloatBytes;
    const double experts = parameters.rounded_experts * largest_share(estimator_.experts_, mesh_.expert);
    const double slab = std::min(shape_.bytes_of(1) * experts * 2 / 3, real(ops::kLeastSlabBytes));
    return std::max({slab, shape_.bytes_of(1) * parameters.largest_rounded * split_, footprint(unit).scratch}) +
           factor_bytes();
  }

  // The copies of the adapters that a step keeps: see ops::FactorCache.
  double factor_bytes() const {
    double elements = 0;
    for (int64_t unit = units_.begin; unit < units_.end && mesh_.zero < 3; ++unit) {
      const Unit& parameters = estimator_.units_[unit];
      elements += parameters.factors + parameters.routed_factors * largest_share(estimator_.experts_, mesh_.expert);
    }
    return shape_.bytes_of(1) * elements;
  }

  // A GPU gathers the weights of the unit that goes backward next. After the first unit, the second goes forward.
  double gathered_ahead(int64_t unit) const {
    const int64_t next = unit > units_.begin ? unit - 1 : unit + 1;
    return layout_.gpu && units_.contains(next) ? shares_[next - units_.begin].gathered : 0;
  }

  // Two neighbouring units are on the device at a time.
  double frozen_bytes() const {
    double window = 0;
    for (size_t unit = 0; unit < shares_.size(); ++unit) {
      window = std::max(window, shares_[unit].streamed + (unit > 0 ? shares_[unit - 1].streamed : 0));
    }
    return sum_of(&Share::frozen) - sum_of(&Share::streamed) + window;
  }

  // No gradient exists yet, and the activations are the cache of keys, with its spare rows: see KvCache.
  RankMemory while_sampling(RankMemory weights) const {
    constexpr double kSpareRows = 1.25;
    const Workload& workload = estimator_.workload_;
    if (workload.in_flight == 0) return {};
    const double answers = real(
        std::min(ceil_div(workload.in_flight, layout_.data_ranks() * mesh_.context), workload.in_flight_on_replica));
    weights.activations = weights.gradients = 0;
    for (int64_t unit = units_.begin; unit < units_.end; ++unit) {
      const Footprint& layer = footprint(unit);
      weights.activations += answers * (kSpareRows * real(workload.typical) * layer.keys + layer.state * split_);
      weights.temporaries = std::max(weights.temporaries, rows_ * layer.passing * split_ + scratch_bytes(unit));
    }
    return weights;
  }

  // Follows a backward pass, in which gradients come as activations go.
  RankMemory fullest_moment() const {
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
  double gpu_program_bytes() const {
    const int64_t stage = layout_.stage_ranks();
    const std::set<std::pair<int64_t, int64_t>> groups{
        {1, mesh_.tensor},     {mesh_.tensor, mesh_.tensor * mesh_.context},
        {1, mesh_.expert},     {1, stage},
        {mesh_.tensor, stage}, {mesh_.expert, stage},
        {stage, layout_.ranks}};
    return kGpuContextBytes +
           kGpuGroupBytes * real(std::ranges::count_if(groups, [](auto group) { return group.first < group.second; }));
  }

  double program_bytes() const {
    return kProgramBytes + kBytesPerTensor * real(std::ssize(model_.registry().parameters));
  }

  double offloaded_inputs() const {
    double bytes = 0;
    for (int64_t unit = units_.begin; offload_.activations && unit < units_.end; ++unit) {
      if (is_layer(unit)) bytes += input_bytes(footprint(unit));
    }
    return bytes;
  }

  // LibTorch rounds each block of pinned memory up to a power of two.
  double pinned_overhead() const {
    const double hidden = rows_ * stream_bytes() * resident_;
    return static_cast<double>(std::bit_ceil(static_cast<uint64_t>(hidden))) / hidden;
  }

  // Of those ranks of this stage that share a machine.
  HostMemory host_memory() const {
    if (!layout_.gpu) return {};
    const int64_t ranks = std::min(layout_.stage_ranks(), layout_.ranks_on_machine);
    double frozen = 0;
    for (int64_t unit = units_.begin; offload_.base && unit < units_.end; ++unit) {
      const Unit& parameters = estimator_.units_[unit];
      frozen +=
          parameters.whole.streamed + parameters.whole.scales +
          parameters.split.streamed * std::min(1.0, real(ranks) / real(mesh_.tensor)) +
          (parameters.routed.streamed + parameters.routed.scales) * std::min(1.0, real(ranks) / real(mesh_.expert));
    }
    return {.frozen = frozen,
            .activations = real(ranks) * in_flight_ * offloaded_inputs() * pinned_overhead(),
            .optimizer = offload_.optimizer ? real(ranks) * sum_of(&Share::state) : 0,
            .program = real(ranks) * (program_bytes() + kGpuHostBytes + (offload_.base ? kPinnedBytes : 0))};
  }

  Traffic traffic() const {
    Traffic sent;
    for (int64_t unit = units_.begin; unit < units_.end; ++unit) {
      const Footprint& layer = footprint(unit);
      const double rows = step_rows_ * (recomputes() && is_layer(unit) ? 3 : 2);
      const double summed = layer.summed + (is_layer(unit) ? 0 : hidden_bytes());
      sent.tensor += rows * summed * others(mesh_.tensor) * (mesh_.sequence_parallel ? 1 : 2);
      sent.context += rows * layer.keys * real(mesh_.context - 1);
      sent.expert += rows * 2 * layer.routed / real(mesh_.tensor) * others(mesh_.expert);
    }
    const double borders = (units_.begin > 0 ? 1 : 0) + (units_.end <= model_.head_unit() ? 1 : 0);
    sent.pipeline = borders * step_rows_ * stream_bytes() * resident_;
    sent.replicas = sum_of(&Share::sent_once) + micro_batches_ * sum_of(&Share::sent_each_micro_batch);
    sent.host = 2 * (sum_of(&Share::streamed) + micro_batches_ * offloaded_inputs() +
                     (offload_.optimizer ? sum_of(&Share::state) : 0));
    return sent;
  }

  double cost(const Traffic& sent) const {
    const Balance& balance = layout_.gpu ? kGpuBalance : kCpuBalance;
    double work = 0;
    for (int64_t unit = std::max<int64_t>(units_.begin, 1); unit < units_.end; ++unit) {
      const Unit& parameters = estimator_.units_[unit];
      const Share& own = shares_[unit - units_.begin];
      const double sweeps = 2 + (estimator_.has_frozen_base() ? 0 : 1) + (is_layer(unit) ? repeats() : 0);
      work += sweeps * (step_rows_ * split_ * (parameters.multiply_adds + footprint(unit).multiply_adds) +
                        micro_batches_ * balance.weight * (own.frozen + own.trained + own.gathered));
      work -= step_rows_ * split_ * memo(unit).multiply_adds;
    }
    // The ranks of an axis lie within so many neighbours.
    const auto price = [&](int64_t span) {
      return span <= layout_.ranks_on_machine ? balance.within_machine : balance.between_machines;
    };
    work += sent.tensor * price(mesh_.tensor) + sent.context * price(mesh_.tensor * mesh_.context) +
            sent.expert * price(mesh_.expert) + sent.replicas * price(layout_.stage_ranks()) +
            sent.pipeline * price(layout_.ranks);
    // Copies hide behind the arithmetic, though never quite. Stages that take all micro-batches at once work in turn.
    const double busy = std::hypot(work, sent.host * balance.host);
    return busy * (offload_.base ? real(mesh_.pipeline) : (micro_batches_ + real(mesh_.pipeline - 1)) / micro_batches_);
  }

  const Estimator& estimator_;
  const Model& model_;
  const Layout& layout_;
  const MeshSettings& mesh_;
  Offload offload_;
  Range units_;
  MicroBatchShape shape_;
  double split_;     // this rank's part of what tensor parallel cuts
  double resident_;  // and of the rows between blocks
  double micro_batches_;
  double micro_batch_tokens_;
  double rows_;  // of a micro-batch, on this context-parallel rank
  double step_rows_;
  double in_flight_;           // micro-batches
  std::vector<Share> shares_;  // of the units, as are the footprints
  std::vector<Footprint> footprints_;
};

Workload Workload::of(const Dataset& dataset, int64_t batch_size) {
  constexpr int64_t kMostSamples = 1000;  // enough for a mean
  const int64_t count = std::min(dataset.size(), kMostSamples);
  int64_t tokens = 0;
  for (int64_t index = 0; index < count; ++index) tokens += dataset.length(index * dataset.size() / count);
  return {batch_size, dataset.longest(), std::max<int64_t>(ceil_div(tokens, count), 1)};
}

Estimator::Estimator(const Model& model, std::span<const TensorInfo> stored, const OptimizerSettings& optimizer,
                     Workload workload)
    : model_(&model),
      workload_(std::move(workload)),
      hidden_size_(model.config().size("hidden_size")),
      units_(model.head_unit() + 1) {
  std::unordered_map<std::string_view, const TensorInfo*> by_name;
  for (const TensorInfo& tensor : stored) by_name.emplace(tensor.name, &tensor);
  for (const Parameter& parameter : model.registry().parameters) {
    const auto found = by_name.find(parameter.name);
    add(parameter, found == by_name.end() ? TensorInfo{"", at::kFloat, parameter.shape} : *found->second,
        std::ssize(state_names(optimizer, parameter)));
  }
  for (int64_t layer = 0; layer < model.layers_in_use(); ++layer) {
    if (const Router* router = model.layer(layer).mlp().router()) experts_ = router->experts();
  }
}

void Estimator::add(const Parameter& parameter, const TensorInfo& stored, int64_t states) {
  const at::ScalarType type = stored.type;
  Unit& unit = units_[parameter.unit];
  const int64_t granules = parameter.placement.granules;
  Holding& placed = granules > 0 ? unit.split : unit.whole;
  Holding& unrouted = parameter.tied ? tied_ : placed;
  Holding& holding = parameter.routed ? unit.routed : unrouted;
  const int64_t elements = c10::multiply_integers(parameter.shape);
  const bool is_matrix = parameter.shape.size() == 2;
  if (parameter.trainable) {
    holding.trained += real(elements);
    holding.state += real(elements * states);
    trained_elements_ += elements;
  } else if (type == kFourBits) {
    holding.streamed += real(elements) / 2;
    (parameter.routed ? holding : unit.whole).scales += real(stored_bytes(stored)) - real(elements) / 2;
  } else {
    (is_matrix ? holding.streamed : holding.resident) += real(TensorInfo{"", type, parameter.shape}.bytes());
  }
  if (parameter.role == Role::kAdapter) {
    (parameter.routed ? unit.routed_factors : unit.factors) += real(elements);
  } else if (is_matrix && parameter.unit > 0 && (parameter.trainable || type != at::kBFloat16)) {
    unit.largest_rounded = std::max(unit.largest_rounded, real(elements));
    if (parameter.routed) unit.rounded_experts += real(elements);
  }
  if (is_matrix && !parameter.routed) (parameter.tied ? units_.back() : unit).multiply_adds += real(elements);
  if (granules > 0) granules_ = std::min(granules_, granules);
}

bool Estimator::admits(const MeshSettings& mesh) const {
  return mesh.tensor <= granules_ && mesh.pipeline <= model_->layers() && mesh.expert <= experts_;
}

void Estimator::require_possible(const MeshSettings& mesh) const {
  require<UsageError>(admits(mesh), "this model takes at most --tensor-parallel ", granules_, ", --pipeline-parallel ",
                      model_->layers(), " and --expert-parallel ", experts_, ".");
}

Estimate Estimator::over_stages(const Layout& layout, std::optional<int64_t> full_micro_batch) const {
  const int64_t stages_on_machine = std::max<int64_t>(layout.ranks_on_machine / layout.stage_ranks(), 1);
  Estimate worst;
  HostMemory host;
  for (int64_t index = 0; index < layout.mesh.pipeline; ++index) {
    const Estimate stage = Stage(*this, layout, index, full_micro_batch).estimate();
    if (index % stages_on_machine == 0) host = {};
    host = {host.frozen + stage.host.frozen, host.activations + stage.host.activations,
            host.optimizer + stage.host.optimizer, host.program + stage.host.program};
    if (host.total() > worst.host.total()) worst.host = host;
    if (stage.memory.total() > worst.memory.total()) worst.memory = stage.memory;
    if (stage.cost > worst.cost) {
      worst.cost = stage.cost;
      worst.traffic = stage.traffic;
    }
  }
  if (workload_.teacher) {
    const Estimate teacher = workload_.teacher(layout);
    worst.memory.frozen += teacher.memory.frozen;
    worst.host.frozen += teacher.host.frozen;
  }
  return worst;
}

}  // namespace gloam
