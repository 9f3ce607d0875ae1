#include "plan/stage.h"

namespace gloam {
namespace {

// How far a device's work falls short of its rates. docs/planning.md sets the results beside measured steps.
struct Prices {
  // A multiply-add's time, over that of one in a large matmul.
  double matmul;
  double attention;
  double recurrence;
  double indexer;
  // How often the bytes of a layer's activations are read or written by all else, in both passes together.
  double activation_passes;
};
constexpr Prices kCpuPrices{.matmul = 1.08, .attention = 1.25, .recurrence = 6, .indexer = 1.4, .activation_passes = 4};
constexpr Prices kGpuPrices{.matmul = 1.1, .attention = 2, .recurrence = 30, .indexer = 1.5, .activation_passes = 4};

// In forward passes. Attention's backward pass has five matmuls for the two of its forward pass.
constexpr double kAttentionSweeps = 3.5;
constexpr double kRecurrenceSweeps = 3;

// AdamW reads the gradient twice, and reads and writes the weight and both moments.
constexpr double kUpdatePasses = 8;

}  // namespace

Traffic Estimator::Stage::traffic() const {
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

double Estimator::Stage::computing_seconds(int64_t unit) const {
  const Prices& prices = layout_.gpu ? kGpuPrices : kCpuPrices;
  const Rates& rates = estimator_.hardware_.rates;
  const Workload& workload = estimator_.workload_;
  const Footprint layer = footprint_of(unit, workload.attended.value_or(workload.longest));
  const Footprint::Arithmetic& own = layer.arithmetic;
  const Footprint::Arithmetic saved = memo(unit, layer).arithmetic;

  // Of the forward pass. Under --recompute nested the mixer runs once more, and is taken to have half of the matrices.
  const double repeats = is_layer(unit) && recomputes() ? 1 : 0;
  const double mixer_repeats = repeats + (is_layer(unit) && shape_.nested ? 1 : 0);
  const double sweeps = (estimator_.has_frozen_base() ? 2 : 3) + (repeats + mixer_repeats) / 2;
  const double matrices = estimator_.units_[unit].multiply_adds * (is_layer(unit) ? 1 : workload.labelled_share);
  const double multiply_adds =
      prices.matmul * (sweeps * (matrices + own.experts) - saved.experts) +
      prices.attention * ((kAttentionSweeps + mixer_repeats) * own.attention - saved.attention) +
      prices.recurrence * (kRecurrenceSweeps + mixer_repeats) * own.recurrence + prices.indexer * own.indexer;

  const double activations = (layer.kept + layer.passing) * split_ + layer.kept_whole + stream_bytes() * resident_;
  const Share& weights = shares_[unit - units_.begin];
  const double bytes = usual_rows_ * activations * prices.activation_passes * (1 + (repeats + mixer_repeats) / 6) +
                       sweeps * micro_batches_ * (weights.frozen + weights.trained + weights.gathered) +
                       kUpdatePasses * weights.shard_gradients;
  return usual_rows_ * split_ * multiply_adds / rates.multiply_adds + bytes / rates.memory;
}

double Estimator::Stage::seconds(const Traffic& sent) const {
  const Rates& rates = estimator_.hardware_.rates;
  double working = 0;
  for (int64_t unit = std::max<int64_t>(units_.begin, 1); unit < units_.end; ++unit) working += computing_seconds(unit);
  // The ranks of an axis lie within so many neighbours.
  const auto link = [&](int64_t span) {
    return span <= layout_.ranks_on_machine ? rates.within_machine : rates.between_machines;
  };
  working += sent.tensor / link(mesh_.tensor) + sent.context / link(mesh_.tensor * mesh_.context) +
             sent.expert / link(mesh_.expert) + sent.replicas / link(layout_.stage_ranks()) +
             sent.pipeline / link(layout_.ranks);

  // The optimizer waits for its state. Other copies hide behind the arithmetic, though never quite.
  const double state = offload_.optimizer ? 2 * sum_of(&Share::state) : 0;
  const double busy = std::hypot(working, (sent.host - state) / rates.host);
  // Stages that take all micro-batches at once work in turn.
  const double turns =
      offload_.base ? real(mesh_.pipeline) : (micro_batches_ + real(mesh_.pipeline - 1)) / micro_batches_;
  return busy * turns + state / rates.host;
}

}  // namespace gloam
