#include "train/trainer.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/machine.h"
#include "base/progress.h"
#include "model/serving.h"
#include "train/checkpoints.h"
#include "train/job.h"
#include "train/liveness.h"
#include "train/memory.h"
#include "train/run_folder.h"
#include "train/step.h"

namespace gloam {
namespace {

constexpr int64_t kMostFailuresInARow = 3;

std::vector<fs::path> inputs_of(const JobSettings& job) {
  std::vector<fs::path> inputs = job.data.sources;
  inputs.emplace_back(job.sources.model);
  if (job.sources.adapter) inputs.emplace_back(*job.sources.adapter);
  return inputs;
}

class Trainer {
 public:
  Trainer(const TrainSettings& settings, const OutputSettings& output, World& world)
      : settings_(settings),
        output_(output),
        world_(world),
        folder_(world.leads() ? std::make_unique<RunFolder>(output, inputs_of(settings.job)) : nullptr),
        job_(settings.job, settings.tuning, world),
        order_(settings.order, job_.dataset().parts()),
        execution_(settle_recompute(settings, job_.model(), job_.dataset().longest(), world)),
        stepper_(job_.model(), execution_),
        optimizer_(settings.optimizer, job_.model().trained_parameters()),
        liveness_(job_.model()),
        identity_(output.defining_options) {
    require(job_.dataset().has_labels(),
            "no token of the dataset carries loss. `gloam preview` shows the samples as the model sees them.");
    identity_.update(job_.identity());
    warn_about_serving(job_.model());
  }

  TrainResult run() {
    const int64_t steps = order_.steps();
    const fs::path destination = final_folder(output_.folder);
    const int64_t start = world_.from_leader([&] { return folder_->begin(identity_, steps); });
    if (start > steps) {
      log::info(output_.folder.string(), " has finished already.");
      return {destination, steps, std::nullopt};
    }
    if (start > 0) {
      state_ = load_checkpoint(checkpoint_folder(output_.folder, start), job_.loaded(), optimizer_);
      log::info("Resuming after step ", start, ".");
    }
    log::info(counted(steps, "step"), " of ", counted(settings_.order.batch_size, "sample"), " ",
              describe_execution(execution_, job_.model().mesh()));

    Progress progress("step", steps, start);
    while (state_.step < steps) {
      const Batch batch(job_.samples(order_.batch(++state_.step)));
      take_step(batch, steps);
      progress.update(state_.step, batch.tokens(), last_loss_.value_or(NAN));
      if (state_.updates > 0 && output_.save_steps > 0 && state_.step % output_.save_steps == 0) {
        if (folder_) folder_->sync_metrics();
        save_checkpoint(checkpoint_folder(output_.folder, state_.step), job_.loaded(), optimizer_, state_, identity_,
                        world_);
      }
    }
    require(state_.updates > 0, "every step was skipped, so there is nothing to save.");
    if (state_.updates < steps) {
      log::warning(steps - state_.updates, " of ", counted(steps, "step"), " changed nothing: see metrics.jsonl.");
    }
    if (folder_) folder_->sync_metrics();
    save_final(destination, job_.loaded(), output_.type, world_);
    if (folder_) folder_->record_finish(steps);
    return {destination, steps, last_loss_};
  }

 private:
  // The loss and the norm are the same on all ranks, so they all take the same branch.
  void take_step(const Batch& batch, int64_t steps) {
    const Stopwatch clock;
    if (batch.labelled() == 0) return skip("none of its tokens carries loss");
    const double loss = stepper_.differentiate(batch);
    const double norm = gradient_norm(job_.model().trained_parameters(), world_.all());
    if (!std::isfinite(loss) || !std::isfinite(norm)) {
      skip(concat("its loss is ", loss, " and its gradient norm ", norm, ", and both must be finite"));
      require(++state_.failures_in_a_row < kMostFailuresInARow, "step ", state_.step, " is the last of ",
              kMostFailuresInARow,
              " in a row with a non-finite loss or norm. Lower --learning-rate, or check the model's weights.");
      return;
    }
    state_.failures_in_a_row = 0;
    liveness_.observe(batch, state_.step == steps);

    const double rate = settings_.schedule.at(state_.step, steps);
    optimizer_.step(++state_.updates, rate, clip_factor(norm, settings_.max_gradient_norm));
    stepper_.share_updates();
    last_loss_ = loss;
    const auto peak = world_.all().all_reduce(index_tensor({peak_memory_bytes()}), Reduction::kMax).item<int64_t>();
    if (!folder_) return;
    folder_->log({{"step", state_.step},
                  {"loss", loss},
                  {"grad_norm", norm},
                  {"learning_rate", rate},
                  {"tokens", batch.tokens()},
                  {"labelled_tokens", batch.labelled()},
                  {"step_seconds", clock.seconds()},
                  {"peak_memory_bytes", peak}});
  }

  void skip(const std::string& reason) {
    log::warning("step ", state_.step, " changes nothing: ", reason, ".");
    if (folder_) folder_->log({{"step", state_.step}, {"skipped", reason}});
  }

  const TrainSettings& settings_;
  const OutputSettings& output_;
  World& world_;
  std::unique_ptr<RunFolder> folder_;  // on rank 0
  Job job_;
  SampleOrder order_;
  ExecutionSettings execution_;
  Stepper stepper_;
  Optimizer optimizer_;
  Liveness liveness_;
  Json identity_;
  TrainerState state_;
  std::optional<double> last_loss_;
};

}  // namespace

TrainResult train(const TrainSettings& settings, const OutputSettings& output, World& world) {
  return Trainer(settings, output, world).run();
}

}  // namespace gloam
