// What a run saves. A folder appears under its name only when every rank's part of it is on disk.
//
// checkpoint-STEP/ is an ordinary adapter or model with float32 values, plus trainer/state.json, the optimizer's
// state and the place in the data under trainer/. Every tensor is whole, so a run can go on from it on any layout.
#pragma once

#include "data/place.h"
#include "engine/engine.h"
#include "run/run_folder.h"

namespace gloam {

// The checkpoint with the lowest loss so far.
struct Best {
  int64_t step = 0;  // 0 for none
  double loss = 0;   // or the negative of a reward
  std::string set;   // a fingerprint: losses on another set do not compare
};

struct TrainerState {
  int64_t step = 0;
  int64_t updates = 0;            // fewer than the steps, if some were skipped
  int64_t failures_in_a_row = 0;  // steps with a non-finite loss or norm
  Best best;
  int64_t schedule_start = 0;  // the step after which the rate's schedule began
  bool by_clock = false;       // it was saved only because time had passed, so the next checkpoint replaces it
  // These two are for an engine that goes on from it.
  Json manners = Json::array();  // of the conversations that were taught: see tasks/habits.h
  int64_t generations = 0;       // its calls of `generate` since the last step, each of which draws anew
};

// A save that fails leaves nothing behind, and throws a SharedError unless a rank is lost. `run` is null on all ranks
// but the first, and there too if the folder is no part of a run.
void save_final(const fs::path& folder, Engine& engine, std::optional<at::ScalarType> type, RunFolder* run,
                World& world);

void save_checkpoint(const fs::path& folder, Engine& engine, const TrainerState& state,
                     const std::optional<DataPlace>& place, const RunRecord& record, RunFolder* run, World& world);

TrainerState load_checkpoint(const fs::path& folder, Engine& engine, World& world);

// The same for an engine that may train other tensors, or with another optimizer.
std::pair<TrainerState, CarriedState> adopt_checkpoint(const fs::path& folder, Engine& engine, World& world);

}  // namespace gloam
