#include "plan/stage.h"

#include "plan/micro_batch_size.h"

namespace gloam {

Estimator::Stage::Stage(const Estimator& estimator, const Layout& layout, int64_t stage,
                        std::optional<int64_t> full_micro_batch)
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
             layout.execution.recompute == Recompute::kNested,
             layout.execution.keeps_scores,
             mesh_.tensor,
             mesh_.context > 1},
      split_(largest_share(estimator.granules_, mesh_.tensor)),
      resident_(mesh_.sequence_parallel ? 1 / real(mesh_.tensor) : 1) {
  if (stage == 0) --units_.begin;
  if (stage == mesh_.pipeline - 1) ++units_.end;
  const Workload& workload = estimator.workload_;
  const int64_t samples = ceil_div(workload.samples, layout.data_ranks());
  int64_t step_tokens = workload.longest + (samples - 1) * workload.typical;
  const int64_t room = micro_batch_tokens(layout.execution);
  const int64_t packed = step_tokens <= room ? step_tokens : room / workload.typical * workload.typical;
  const int64_t tokens = std::max(workload.longest, full_micro_batch.value_or(packed));
  // A step that can be longer still has a second micro-batch, which runs beside the gradients of the first.
  if (full_micro_batch) step_tokens = std::max(step_tokens, tokens + (tokens < samples * workload.longest ? 1 : 0));
  micro_batches_ = real(ceil_div(step_tokens, tokens));
  micro_batch_tokens_ = real(tokens);
  rows_ = micro_batch_tokens_ / real(mesh_.context);
  shape_.rows = ceil_div(tokens, mesh_.context * mesh_.tensor);
  step_rows_ = real(step_tokens) / real(mesh_.context);
  usual_rows_ = real(samples * workload.typical) / real(mesh_.context);
  in_flight_ = std::min(step_rows_ / rows_, offload_.base ? micro_batches_ : real(mesh_.pipeline - stage));
  for (int64_t unit = units_.begin; unit < units_.end; ++unit) {
    shares_.push_back(share_of(unit));
    footprints_.push_back(footprint_of(unit, shape_.length));
  }
}

Estimate Estimator::Stage::estimate() const {
  const Traffic sent = traffic();
  return {fullest_moment(), host_memory(), sent, micro_batches_, seconds(sent)};
}

// The head's unit has a layer too, if the MTP block is in use.
Footprint Estimator::Stage::footprint_of(int64_t unit, int64_t length) const {
  MicroBatchShape shape = shape_;
  shape.length = length;
  shape.nested &= is_layer(unit);
  return 0 < unit && unit <= model_.layers_in_use() ? model_.layer(unit - 1).footprint(shape) : Footprint();
}

double Estimator::Stage::sum_of(double Share::* part) const {
  double sum = 0;
  for (const Share& unit : shares_) sum += unit.*part;
  return sum;
}

void Estimator::Stage::add(Share& sum, const Holding& holding, double part, int64_t replicas, bool tied) const {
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

Estimator::Stage::Share Estimator::Stage::share_of(int64_t unit) const {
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

}  // namespace gloam
