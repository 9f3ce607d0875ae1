#include "train/trainer.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/machine.h"
#include "base/progress.h"
#include "device/gpu.h"
#include "model/serving.h"
#include "ops/timed_scope.h"
#include "optim/router_balance.h"
#include "train/checkpoints.h"
#include "train/job.h"
#include "train/liveness.h"
#include "train/memory.h"
#include "train/pass_size.h"
#include "train/run_folder.h"
#include "train/step.h"
#include "train/stopping.h"
#include "train/validation.h"

namespace gloam {
namespace {

constexpr int64_t kMostFailuresInARow = 3;

std::vector<fs::path> inputs_of(const JobSettings& job) {
  std::vector<fs::path> inputs = job.data.sources;
  for (const NamedSource& set : job.data.eval_sets) inputs.push_back(set.source);
  inputs.emplace_back(job.sources.model);
  if (job.sources.adapter) inputs.emplace_back(*job.sources.adapter);
  return inputs;
}

class Trainer {
 public:
  Trainer(const TrainSettings& settings, const OutputSettings& output, const CareSettings& care, World& world)
      : settings_(settings),
        output_(output),
        care_(care),
        world_(world),
        stopping_(care.time_limit),
        folder_(world.leads() ? std::make_unique<RunFolder>(output, care, inputs_of(settings.job)) : nullptr),
        job_(settings, world),
        validation_(settings.job.data, job_, world),
        order_(settings.order, job_.dataset().parts()),
        execution_(job_.execution()),
        stepper_(job_.model(), execution_),
        optimizer_(settings.optimizer, job_.model().trained_parameters(), job_.model().mesh()),
        profiler_(output.profile, profile_folder(output.folder), world.rank(), compute_device().is_cuda()),
        liveness_(job_.model()),
        record_{output.defining_options,
                record_of_passes(layout_of(settings.job.mesh, execution_, world), job_.model())} {
    require(job_.dataset().has_labels() || !settings.tuning.objective.language,
            "no token of the dataset carries loss. `gloam preview` shows the samples as the model sees them.");
    record_.identity.update(job_.identity());
    warn_about_serving(job_.model());
    if (!job_.loaded().whole_tensors().empty()) {
      log::warning("vLLM refuses an adapter with whole modules. Merge it with `gloam export` before serving there.");
    }
  }

  TrainResult run() {
    const int64_t steps = order_.steps();
    require<UsageError>(output_.profile.steps.begin <= steps, "--profile starts at step ", output_.profile.steps.begin,
                        ", but the run has only ", counted(steps, "step"), ".");
    const fs::path destination = final_folder(output_.folder);
    const int64_t start = world_.from_leader([&] { return folder_->begin(record_, steps); });
    if (start > steps) {
      log::info(output_.folder.string(), " has finished already.");
      return {destination, steps, std::nullopt, true};
    }
    if (start > 0) resume(start);
    describe_mixture();
    log::info(counted(steps, "step"), " of ", counted(settings_.order.batch_size, "sample"),
              ", in micro-batches of up to ", counted(pass_tokens(execution_, job_.model()), "token"), ", ",
              describe_execution(execution_, job_.model().mesh()));

    Progress progress("step", steps, start);
    stopping_.begin();
    while (state_.step < steps) {
      const Batch batch(job_.samples(order_.batch(++state_.step)));
      profiler_.before(state_.step);
      take_step(batch, steps);
      profiler_.after(state_.step, state_.step == steps);
      progress.update(state_.step, batch.tokens(), last_loss_.value_or(NAN));
      if (is_due(care_.eval_steps) || state_.step == steps) validate();
      if (is_due(output_.save_steps) || state_.best.step == state_.step) save();
      if (const auto reason = stopping_.agree(world_); reason && state_.step < steps) return stop(*reason);
    }
    require(state_.updates > 0, "every step was skipped, so there is nothing to save.");
    if (state_.updates < steps) {
      log::warning(steps - state_.updates, " of ", counted(steps, "step"), " changed nothing: see metrics.jsonl.");
    }
    if (folder_) folder_->sync_metrics();
    save_final(destination, job_.loaded(), output_.type, settings_.job.data.text_options.value("chat-template", ""),
               world_);
    if (folder_) folder_->tidy_checkpoints(state_.best.step);  // a kill may have come between a save and its tidying
    if (folder_) folder_->record_finish();
    if (state_.best.step > 0) {
      log::info("The lowest loss, ", fixed(state_.best.loss, 4), ", was that of ",
                checkpoint_folder(output_.folder, state_.best.step).string(), ".");
    }
    return {destination, steps, last_loss_, true};
  }

 private:
  bool is_due(int64_t interval) const { return interval > 0 && state_.step % interval == 0; }

  void resume(int64_t step) {
    state_ = load_checkpoint(checkpoint_folder(output_.folder, step), job_.loaded(), optimizer_, world_);
    stepper_.share_updates();
    saved_step_ = step;
    log::info("Resuming after step ", step, ".");
  }

  void describe_mixture() const {
    const DataSettings& data = settings_.job.data;
    const std::vector<MixturePart> parts = job_.dataset().parts();
    for (size_t part = 0; part < data.weights.size(); ++part) {
      log::info(data.sources[part].string(), ": an epoch makes ", counted(order_.quotas()[part], "draw"), " from its ",
                counted(parts[part].samples, "sample"), ".");
    }
  }

  void validate() {
    const std::vector<Validation::Score> scores =
        validation_.score(stepper_, job_.model().mesh(), pass_tokens(execution_, job_.model()));
    for (const auto& [set, result] : scores) {
      log::info("step ", state_.step, ": loss ", fixed(result.loss(), 4), " on ", set);
      if (!folder_) continue;
      folder_->log({{"step", state_.step},
                    {"eval_set", set},
                    {"eval_loss", result.loss()},
                    {"eval_labelled_tokens", result.labelled_tokens}});
    }
    if (!care_.keep_best || state_.updates == 0) return;
    const Best candidate{state_.step, scores.front().result.loss(), validation_.fingerprint()};
    const Best& best = state_.best;
    if (best.step > 0 && best.set != candidate.set) {
      log::warning("the set that decides what is best has changed, so the loss of step ", best.step,
                   " no longer counts.");
    }
    if (std::isfinite(candidate.loss) && (best.set != candidate.set || candidate.loss < best.loss)) {
      state_.best = candidate;
    }
  }

  // Older checkpoints go only once the new one is whole.
  void save() {
    if (state_.updates == 0 || saved_step_ == state_.step) return;
    const Stopwatch clock;
    if (folder_) folder_->sync_metrics();
    save_checkpoint(checkpoint_folder(output_.folder, state_.step), job_.loaded(), optimizer_, state_, record_, world_);
    saved_step_ = state_.step;
    if (folder_) folder_->tidy_checkpoints(state_.best.step);
    world_.meet();  // removing a checkpoint may take longer than an exchange may
    stopping_.record_save(clock.seconds());
  }

  TrainResult stop(const std::string& reason) {
    log::info("Stopping ", reason, ", after step ", state_.step, ".");
    save();
    if (folder_) folder_->write_report("Stopped " + reason);
    return {saved_step_ > 0 ? checkpoint_folder(output_.folder, saved_step_) : fs::path(), state_.step, last_loss_,
            false};
  }

  // The loss and the norm are the same on all ranks, so they all take the same branch.
  void take_step(const Batch& batch, int64_t steps) {
    const Stopwatch clock;
    const Objective& objective = settings_.tuning.objective;
    if (objective.language && batch.labelled() == 0) return skip("none of its tokens carries loss");
    const Tally tally = stepper_.differentiate(batch, objective);
    const double norm = gradient_norm(job_.model().trained_parameters(), world_.all());
    if (!std::isfinite(tally.whole_loss()) || !std::isfinite(norm)) {
      skip(concat("its loss is ", tally.whole_loss(), " and its gradient norm ", norm, ", and both must be finite"));
      const bool gives_up = ++state_.failures_in_a_row >= kMostFailuresInARow;
      if (gives_up && folder_) folder_->write_report("Ended by non-finite steps");
      require(!gives_up, "step ", state_.step, " is the last of ", kMostFailuresInARow,
              " in a row with a non-finite loss or norm. Lower --learning-rate, or check the model's weights.");
      return;
    }
    state_.failures_in_a_row = 0;
    liveness_.observe(batch, state_.step == steps);

    const double rate = settings_.schedule.at(state_.step, steps);
    Json metrics = tally.metrics();
    update(tally, rate, clip_factor(norm, settings_.max_gradient_norm), metrics);
    last_loss_ = tally.loss();
    const Json memory = peak_memory();
    if (!folder_) return;
    Json line{{"step", state_.step},
              {"loss", tally.loss()},
              {"grad_norm", norm},
              {"learning_rate", rate},
              {"tokens", batch.tokens()},
              {"labelled_tokens", batch.labelled()},
              {"step_seconds", clock.seconds()}};
    line.update(memory);
    line.update(metrics);
    folder_->log(line);
  }

  // Of the largest rank.
  Json peak_memory() const {
    const int64_t on_device = gpu() != nullptr ? gpu()->module().peak_bytes() : 0;
    const Tensor peaks = world_.all().all_reduce(index_tensor({peak_memory_bytes(), on_device}), Reduction::kMax);
    Json memory{{"peak_memory_bytes", peaks[0].item<int64_t>()}};
    if (gpu() != nullptr) memory["peak_device_memory_bytes"] = peaks[1].item<int64_t>();
    return memory;
  }

  void update(const Tally& tally, double rate, double clip, Json& metrics) {
    const ops::TimedScope timed("optimizer");
    const ops::KernelScope kernels(execution_.kernels, execution_.type);
    const TuningSettings& tuning = settings_.tuning;
    optimizer_.step(++state_.updates, rate, clip);
    if (tuning.qk_clip) metrics["clipped_heads"] = clip_logits(job_.model(), tally.peak_logits(), *tuning.qk_clip);
    if (tuning.router_bias_rate > 0) balance_routers(job_.model(), tally.expert_loads(), tuning.router_bias_rate);
    stepper_.share_updates();
  }

  void skip(const std::string& reason) {
    log::warning("step ", state_.step, " changes nothing: ", reason, ".");
    if (folder_) folder_->log({{"step", state_.step}, {"skipped", reason}});
  }

  const TrainSettings& settings_;
  const OutputSettings& output_;
  const CareSettings& care_;
  World& world_;
  Stopping stopping_;
  std::unique_ptr<RunFolder> folder_;  // on rank 0
  Job job_;
  Validation validation_;
  SampleOrder order_;
  ExecutionSettings execution_;
  Stepper stepper_;
  Optimizer optimizer_;
  Profiler profiler_;
  Liveness liveness_;
  RunRecord record_;
  TrainerState state_;
  int64_t saved_step_ = 0;
  std::optional<double> last_loss_;
};

}  // namespace

TrainResult train(const TrainSettings& settings, const OutputSettings& output, const CareSettings& care, World& world) {
  return Trainer(settings, output, care, world).run();
}

}  // namespace gloam
