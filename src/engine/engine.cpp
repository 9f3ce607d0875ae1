#include "engine/engine.h"

#include "base/random.h"
#include "device/gpu.h"
#include "ops/timed_scope.h"
#include "optim/router_balance.h"
#include "plan/micro_batch_size.h"

namespace gloam {
namespace {

Tensor zeros_on_device(int64_t size, at::ScalarType type = at::kFloat) {
  return at::zeros({size}, at::device(compute_device()).dtype(type));
}

Scores blank_scores(const Batch& batch, bool with_hits) {
  return {zeros_on_device(batch.tokens()), with_hits ? zeros_on_device(batch.tokens()) : Tensor()};
}

// Adds what one setting needs of the others, and refuses what cannot work.
EngineSettings completed(EngineSettings settings) {
  TuningSettings& tuning = settings.tuning;
  tuning.losses.peak_logits |= tuning.qk_clip.has_value();
  tuning.losses.expert_loads |= tuning.router_bias_rate > 0;
  if (tuning.losses.mtp_coefficient > 0) tuning.losses.mtp_steps = std::max<int64_t>(tuning.losses.mtp_steps, 1);
  settings.model.mtp_steps = tuning.losses.mtp_steps;
  const auto& [base, activations, optimizer] = settings.execution.offload;
  require<UsageError>(gpu() != nullptr || !(base || activations || optimizer),
                      "--offload has nothing to act on: this run computes on the CPU.");
  const Recompute recompute = settings.execution.recompute;
  require<UsageError>(
      !activations || tuning.tuner == Tuner::kNone || recompute == Recompute::kAuto || recompute >= Recompute::kLayer,
      "--offload activations keeps only each layer's input, and so needs --recompute layer, nested or auto.");
  return settings;
}

}  // namespace

Engine::Engine(Folders folders, const EngineSettings& settings, World& world, const Settle& settle)
    : settings_(completed(settings)),
      world_(world),
      mesh_(settings.mesh, world),
      loaded_(std::move(folders), settings_.model, settings_.tuning, mesh_,
              [&](const LoadedModel& declared) { return settle_execution(declared, settle); }),
      executor_(loaded_, settings_.execution) {
  if (settings.tuning.tuner != Tuner::kNone) loaded_.require_one_pattern();
}

bool Engine::settle_execution(const LoadedModel& declared, const Settle& settle) {
  check_attention_form(declared.model(), execution().attention);
  const ExecutionSettings settled = settle ? settle(declared) : execution();
  set_micro_batching(settled);
  settings_.execution.offload = settled.offload;
  return settled.offload.base;
}

void Engine::set_micro_batching(const ExecutionSettings& settled) {
  settings_.execution.recompute = settled.recompute == Recompute::kAuto ? Recompute::kLayer : settled.recompute;
  settings_.execution.keeps_scores = settled.keeps_scores;
  settings_.execution.micro_batch_tokens = settled.micro_batch_tokens;
}

void Engine::require_tuner() const {
  require<SharedError>(settings_.tuning.tuner != Tuner::kNone, "this engine trains nothing. Give it a tuner.");
}

Optimizer& Engine::optimizer() {
  require_tuner();
  if (optimizer_) return *optimizer_;
  return optimizer_.emplace(settings_.optimizer, model().trained_parameters(), mesh_, execution().offload.optimizer);
}

int64_t Engine::micro_batch_tokens() const { return gloam::micro_batch_tokens(execution()); }

std::string Engine::describe_execution() const {
  const Recompute recompute = execution().recompute;
  return concat("in ", dtype_name(execution().type),
                recompute == Recompute::kPartial ? " with partial recomputation" : "",
                recompute == Recompute::kLayer ? " with recomputation" : "",
                recompute == Recompute::kNested ? " with nested recomputation" : "", " on ", mesh_.describe(), " [",
                backend().describe(), "]");
}

// One rank writes each row, and the others leave it 0, so a sum over the ranks is exact.
Work Engine::work_on(const Batch& batch, const LogprobsOptions& options, const LossTerms* terms, const Scores& own,
                     const Weighing& weighing) const {
  require<SharedError>(!batch.samples().empty(), "the batch has no samples.");
  batch.require_within(model().config().size("vocab_size"));
  require<SharedError>(options.temperature > 0, "the temperature of a log-probability must be above 0, and is ",
                       options.temperature, ".");
  const std::vector<MicroBatchMembers> members =
      (weighing.packing ? *weighing.packing : pack(batch.lengths(), mesh_.data.size(), micro_batch_tokens()))
          .at(mesh_.data.rank());
  std::optional<uint64_t> dropout_seed;
  if (options.with_dropout && loaded_.dropout() > 0) {
    dropout_seed = derive(derive(settings_.tuning.seed, "dropout"), updates_);
  }
  const auto pack_one = [=, this, &batch](int64_t index) {
    return pack_micro_batch(batch, members[index], model(), execution(), options.predict, terms, dropout_seed);
  };
  const auto head = [=, this](const LabelledMicroBatch& packed, const Tensor& features, int64_t /*variant*/) {
    const Tensor rows = packed.batch_rows.index_select(0, packed.targets.rows);
    ops::HeadTargets targets{packed.targets.ids, options.temperature};
    const auto run = [&] { return model().decoder().head.loss(features, packed.inputs, packed.targets.rows, targets); };
    if (weighing.whole_micro_batch) {
      const at::NoGradGuard only_forward;
      const Tensor weights = weighing.weigh(run().logprobs, rows);
      targets.weigh = [weights](const Tensor& /*some*/, Range chunk) { return rows_of(weights, chunk); };
    } else if (weighing.weigh) {
      targets.weigh = [&](const Tensor& some, Range chunk) { return weighing.weigh(some, rows_of(rows, chunk)); };
    }
    targets.z_weight = weighing.z_weight;
    targets.wants_hits = own.hits.defined();
    const ops::HeadLoss result = run();
    if (mesh_.tensor.rank() > 0) return result.loss;
    own.logprobs.index_copy_(0, rows, result.logprobs);
    if (own.hits.defined()) own.hits.index_copy_(0, rows, result.hits);
    if (result.z_loss.defined()) weighing.metrics->add_z_loss(result.z_loss);
    return result.loss;
  };
  return {.micro_batches = std::ssize(members),
          .pack = pack_one,
          .head = head,
          .observer = options.observer,
          .starting_values = options.starting_values};
}

Scores Engine::of_all_ranks(const Scores& own) const {
  if (!own.hits.defined()) return {mesh_.all.all_reduce(own.logprobs.cpu())};
  const Tensor both = mesh_.all.all_reduce(at::stack({own.logprobs, own.hits}).cpu());
  return {both[0], both[1]};
}

Tensor Engine::logprobs(const Batch& batch, const LogprobsOptions& options) {
  const Scores own = blank_scores(batch, /*with_hits=*/false);
  executor_.run(work_on(batch, options, nullptr, own, {}));
  return of_all_ranks(own).logprobs;
}

Scores Engine::score(const Batch& batch, const LogprobsOptions& options) {
  const Scores own = blank_scores(batch, /*with_hits=*/true);
  executor_.run(work_on(batch, options, nullptr, own, {}));
  return of_all_ranks(own);
}

BatchMetrics Engine::measure(const Batch& batch) {
  const LossTerms terms = loss_terms().measured();
  BatchMetrics metrics(model(), terms, batch);
  const Scores own = blank_scores(batch, /*with_hits=*/true);
  Work work = work_on(batch, {}, &terms, own, {});
  work.metrics = &metrics;
  work.pack = [pack_one = work.pack](int64_t index) {
    LabelledMicroBatch packed = pack_one(index);
    packed.inputs.only_measured = true;
    for (MtpInputs& step : packed.mtp) step.inputs.only_measured = true;
    return packed;
  };
  executor_.run(work);
  metrics.finish();
  const Scores scores = of_all_ranks(own);
  metrics.set_language_loss(NAN, scores.logprobs, scores.hits);
  return metrics;
}

// A group that lies in one micro-batch is weighed there, at the price of a second run of the head. If the groups do not
// fit, the whole batch first runs forward once more.
Engine::Weighing Engine::plan_weighing(const Batch& batch, const Objective& objective, const LogprobsOptions& scoring) {
  const int64_t group = objective.samples_per_group();
  if (group == 0 || !loss_terms().language) return {.weigh = std::bind_front(&Objective::weights, &objective)};
  require<SharedError>(std::ssize(batch.samples()) % group == 0, "the objective takes samples in groups of ", group,
                       ", and the batch has ", batch.samples().size(), ".");
  const auto weights_of_all = [&objective](const Tensor& scores) {
    const Tensor weights = objective.weights(scores, at::arange(scores.numel(), at::kLong));
    return weights.defined() ? weights : at::ones_like(scores);
  };
  if (auto packing = pack_groups(batch.lengths(), group, mesh_.data.size(), micro_batch_tokens())) {
    const auto weigh = [=, this, tokens = batch.tokens()](const Tensor& some, const Tensor& rows) {
      const Tensor places = rows.cpu();
      const Tensor known = mesh_.context.all_reduce(at::zeros({tokens}).index_copy_(0, places, some.cpu()));
      return upload(weights_of_all(known).index_select(0, places), compute_device());
    };
    return {std::move(packing), weigh, /*whole_micro_batch=*/true};
  }
  const Tensor weights = upload(weights_of_all(logprobs(batch, scoring)), compute_device());
  return {.weigh = [weights](const Tensor& /*some*/, const Tensor& rows) { return weights.index_select(0, rows); }};
}

std::vector<double> Engine::losses_under(std::span<const std::string> index_patterns, const Batch& batch) {
  require(!index_patterns.empty() && batch.labelled() > 0,
          "patterns are compared by a loss, and need a pattern and a label.");
  require(model().can_share_selections(), "this model has no IndexShare pattern.");
  int64_t first_indexer = 0;
  while (first_indexer < model().layers() && model().layer(first_indexer).mixer().selector() == Selector::kNone) {
    ++first_indexer;
  }
  for (const std::string& pattern : index_patterns) {
    const auto drops_or_keeps = [](char letter, char own) { return letter == own || letter == 'S'; };
    require(std::ranges::equal(pattern, model().index_pattern(), drops_or_keeps) && pattern[first_indexer] == 'F',
            "the pattern ", pattern, " is not the model's ", model().index_pattern(),
            " with some indexers after the first left out.");
  }
  const Tensor sums = zeros_on_device(std::ssize(index_patterns), at::kDouble);
  Work work = work_on(batch, {}, nullptr, {}, {});
  work.index_patterns = index_patterns;
  work.head = [&](const LabelledMicroBatch& packed, const Tensor& features, int64_t variant) {
    const auto& [rows, ids] = packed.targets;
    const Tensor scores = model().decoder().head.loss(features, packed.inputs, rows, {ids}).logprobs;
    if (mesh_.tensor.rank() == 0) sums[variant].sub_(scores.sum(at::kDouble));
    return Tensor();
  };
  executor_.run(work);
  const Tensor losses = mesh_.all.all_reduce(sums.cpu()) / batch.labelled();
  return {losses.const_data_ptr<double>(), losses.const_data_ptr<double>() + losses.numel()};
}

BatchMetrics Engine::backward(const Batch& batch, const Objective& objective, const BackwardOptions& options) {
  require_tuner();
  const LossTerms& terms = loss_terms();
  const LogprobsOptions scoring{
      .temperature = objective.temperature(), .observer = options.observer, .with_dropout = true};
  BatchMetrics metrics(model(), terms, batch);
  const Scores own = blank_scores(batch, objective.imitates() && terms.language);
  Weighing weighing = plan_weighing(batch, objective, scoring);
  if (terms.z_coefficient > 0) weighing.z_weight = metrics.z_weight() / objective.scale();
  weighing.metrics = &metrics;
  Work work = work_on(batch, scoring, &terms, own, weighing);
  if (!terms.language) work.head = nullptr;
  work.metrics = &metrics;
  work.backward = true;
  work.loss_scale = objective.scale();
  work.last_before_update = options.last_before_step;
  work.one_at_a_time = options.one_at_a_time;
  executor_.run(work);
  has_gradients_ = true;
  gradient_norm_.reset();

  const ops::TimedScope timed("reduce");
  options.last_before_step ? executor_.replicas().finish_reducing() : executor_.replicas().finish_transfers();
  const Scores scores = of_all_ranks(own);
  metrics.finish();
  peak_logits_ = peak_logits_.defined() ? at::maximum(peak_logits_, metrics.peak_logits()) : metrics.peak_logits();
  expert_loads_ = expert_loads_.defined() ? expert_loads_ + metrics.expert_loads() : metrics.expert_loads();
  metrics.set_language_loss(objective.loss(scores.logprobs), scores.logprobs, scores.hits);
  return metrics;
}

double Engine::gradient_norm() {
  require<SharedError>(has_gradients_, "there is no gradient yet. Call `backward` first.");
  if (gradient_norm_) return *gradient_norm_;
  executor_.replicas().finish_reducing();
  return gradient_norm_.emplace(gloam::gradient_norm(model().trained_parameters(), mesh_.all));
}

void Engine::discard_gradients() {
  executor_.replicas().finish_reducing();
  for (Parameter* parameter : as_stacked(model().trained_parameters())) parameter->gradient.reset();
  has_gradients_ = false;
  peak_logits_.reset();
  expert_loads_.reset();
}

StepMetrics Engine::step(double learning_rate) {
  StepMetrics metrics{gradient_norm()};
  require<SharedError>(std::isfinite(metrics.gradient_norm), "the gradient's norm is ", metrics.gradient_norm,
                       ", so no step can be taken. Discard the gradients to go on.");
  const ops::TimedScope timed("optimizer");
  const TuningSettings& tuning = settings_.tuning;
  optimizer().step(backend(), ++updates_, learning_rate,
                   clip_factor(metrics.gradient_norm, settings_.max_gradient_norm));
  if (tuning.qk_clip) metrics.clipped_heads = clip_logits(model(), peak_logits_, *tuning.qk_clip);
  if (tuning.router_bias_rate > 0) balance_routers(model(), expert_loads_, tuning.router_bias_rate);
  share_updates();
  discard_gradients();
  return metrics;
}

}  // namespace gloam
