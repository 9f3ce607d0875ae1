#include "plan/estimate.h"

#include <unordered_map>

#include "formats/schemes.h"
#include "model/layers/router.h"
#include "plan/stage.h"

namespace gloam {
namespace {

double real(int64_t value) { return static_cast<double>(value); }

}  // namespace

Workload Workload::of(const Dataset& dataset, int64_t batch_size) {
  constexpr int64_t kMostSamples = 1000;  // enough for a mean
  const int64_t count = std::min(dataset.size(), kMostSamples);
  int64_t tokens = 0;
  int64_t labels = 0;
  double pairs = 0;
  for (int64_t draw = 0; draw < count; ++draw) {
    const int64_t index = draw * dataset.size() / count;
    tokens += dataset.length(index);
    labels += dataset.labelled(index);
    pairs += std::pow(real(dataset.length(index)), 2);
  }
  return {.samples = batch_size,
          .longest = dataset.longest(),
          .typical = std::max<int64_t>(ceil_div(tokens, count), 1),
          .attended = std::llround(pairs / real(tokens)),
          .labelled_share = dataset.example() == Example::kPrompt ? 1 : real(labels) / real(tokens)};
}

Estimator::Estimator(const Model& model, std::span<const TensorInfo> stored, const OptimizerSettings& optimizer,
                     Workload workload, const Hardware& hardware)
    : model_(&model),
      workload_(std::move(workload)),
      hardware_(hardware),
      hidden_size_(model.config().size("hidden_size")),
      units_(model.head_unit() + 1) {
  std::unordered_map<std::string_view, const TensorInfo*> by_name;
  for (const TensorInfo& tensor : stored) by_name.emplace(tensor.name, &tensor);
  for (const Parameter& parameter : model.registry().parameters) {
    const auto found = by_name.find(parameter.name);
    add(parameter, found == by_name.end() ? TensorInfo{"", at::kFloat, parameter.shape} : *found->second,
        std::ssize(state_names(optimizer, parameter)));
  }
  for (const Projection& projection : model.registry().projections) {
    dropout_bytes_ = std::max(dropout_bytes_, projection.dropout_bytes());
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
  if (!parameter.trainable) frozen_bytes_ += real(stored_bytes(stored));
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
    if (stage.seconds > worst.seconds) {
      worst.seconds = stage.seconds;
      worst.micro_batches = stage.micro_batches;
      worst.traffic = stage.traffic;
    }
  }
  if (workload_.teacher) {
    const Estimate teacher = workload_.teacher(layout);
    worst.memory.frozen += teacher.memory.frozen;
    worst.host.frozen += teacher.host.frozen;
  }
  add_disk(layout, worst);
  return worst;
}

// Both passes read what the host cannot keep of the mapped weights. A CPU makes them for each micro-batch.
void Estimator::add_disk(const Layout& layout, Estimate& estimate) const {
  const auto ranks = real(layout.ranks_on_machine);
  const double mapped = layout.gpu ? estimate.host.frozen : std::min(frozen_bytes_, ranks * estimate.memory.frozen);
  const double others =
      layout.gpu ? estimate.host.total() - mapped : ranks * (estimate.memory.total() - estimate.memory.frozen);
  estimate.spilled = std::clamp(mapped + others - hardware_.host_bytes, 0.0, mapped);
  estimate.traffic.disk = 2 * estimate.spilled * (layout.gpu ? 1 : estimate.micro_batches);
  estimate.seconds = std::hypot(estimate.seconds, estimate.traffic.disk / hardware_.rates.disk);
}

}  // namespace gloam
