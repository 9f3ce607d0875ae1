#include "run/checkpointer.h"

#include "base/log.h"
#include "base/process.h"
#include "parallel/launch.h"

namespace gloam {

TrainerState Checkpointer::load(int64_t step) {
  saved_step_ = step;
  return load_checkpoint(latest(), engine_, world_);
}

void Checkpointer::save(const TrainerState& state) {
  if (!has_unsaved_updates(state)) return;
  const Stopwatch clock;
  tried_step_ = state.step;
  write(state);
  world_.together([&] {
    if (folder_ != nullptr) folder_->tidy_checkpoints(state.best.step);
  });
  announce(latest(), state.step);
  stopping_.record_save(clock.seconds());
}

// A gloam that the command starts must not take itself for one of this run's ranks, nor write to this run's output.
void Checkpointer::announce(const fs::path& saved, int64_t step) {
  if (!command_) return;
  const std::string script =
      concat("exec </dev/null >&2; unset GLOAM_CALLER ", join(launch_variables(), " "), "\n", *command_);
  world_.together([&] {
    if (!world_.leads()) return;
    const int status =
        wait_for(spawn({"/bin/sh", "-c", script}, {{"GLOAM_CHECKPOINT", saved}, {"GLOAM_STEP", concat(step)}}));
    if (status != 0) log::warning("--on-checkpoint ", describe_exit(status), " for ", saved.string(), ".");
  });
}

void Checkpointer::save_by_clock(TrainerState state) {
  const Stopwatch clock;
  state.by_clock = true;
  try {
    save(state);
  } catch (const SharedError& error) {
    log::warning("the run goes on without its latest checkpoint: ", error.what());
    stopping_.record_save(clock.seconds());
  }
}

std::string Checkpointer::rescue(const TrainerState& state) {
  if (!has_unsaved_updates(state) || tried_step_ >= state.step) return "";
  try {
    write(state);
  } catch (const SharedError& error) {
    log::warning(error.what());
    return "";
  }
  return concat(" The run is saved in ", latest().string(), ".");
}

fs::path Checkpointer::latest() const { return saved_step_ > 0 ? checkpoint_folder(output_, saved_step_) : fs::path(); }

void Checkpointer::write(const TrainerState& state) {
  while (feed_->step() < state.step) feed_->next();
  save_checkpoint(checkpoint_folder(output_, state.step), engine_, state, feed_->place(), record_, folder_, world_);
  saved_step_ = state.step;
}

}  // namespace gloam
