// Saves a run's checkpoints: when they are due, by the clock, and after an error. Every rank calls each function.
#pragma once

#include "data/feed.h"
#include "run/checkpoints.h"
#include "run/stopping.h"

namespace gloam {

class Checkpointer {
 public:
  // `folder` is null on all ranks but the first. `stopping` is told how long each save takes.
  Checkpointer(fs::path output, std::optional<std::string> command, RunFolder* folder, const RunRecord& record,
               Engine& engine, Stopping& stopping, World& world)
      : output_(std::move(output)),
        command_(std::move(command)),
        folder_(folder),
        record_(record),
        engine_(engine),
        stopping_(stopping),
        world_(world) {}

  TrainerState load(int64_t step);

  // Before any save. `feed` is at the run's start.
  void follow(const Feed& feed) { feed_ = std::make_unique<Feed>(feed); }

  // Runs the user's --on-checkpoint for a folder that has been saved. Its failure is only a warning.
  void announce(const fs::path& saved, int64_t step);

  // Does nothing if the state has been saved. Older checkpoints go only once the new one is whole.
  void save(const TrainerState& state);

  // A failure is only a warning: a checkpoint is several times as large as the result, which may still fit.
  void save_by_clock(TrainerState state);

  // Saves the last step that went well, and says so for the end of an error's message. It removes no checkpoint, since
  // the fault may lie in these weights.
  std::string rescue(const TrainerState& state);

  // Empty if there is none.
  fs::path latest() const;

 private:
  bool has_unsaved_updates(const TrainerState& state) const { return state.updates > 0 && state.step > saved_step_; }
  void write(const TrainerState& state);

  fs::path output_;
  std::optional<std::string> command_;
  RunFolder* folder_;
  const RunRecord& record_;
  Engine& engine_;
  Stopping& stopping_;
  World& world_;
  std::unique_ptr<Feed> feed_;  // at the step saved last: the run's own may have drawn for one that failed
  int64_t saved_step_ = 0;
  int64_t tried_step_ = 0;  // of the last save, even if it failed
};

}  // namespace gloam
