#include "run/checkpointer.h"

#include "base/log.h"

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
  stopping_.record_save(clock.seconds());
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
  save_checkpoint(checkpoint_folder(output_, state.step), engine_, state, record_, folder_, world_);
  saved_step_ = state.step;
}

}  // namespace gloam
