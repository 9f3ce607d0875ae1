// What a run saves. A folder appears under its name only when every rank's part of it is on disk.
//
// checkpoint-STEP/ is an ordinary adapter or model with float32 values, plus trainer/state.json and the optimizer's
// state under trainer/. Every tensor is whole, so a run can go on from it on any layout.
#pragma once

#include "train/loaded_model.h"

namespace gloam {

struct TrainerState {
  int64_t step = 0;
  int64_t updates = 0;            // fewer than the steps, if some were skipped
  int64_t failures_in_a_row = 0;  // steps with a non-finite loss or norm
};

void save_final(const fs::path& folder, const LoadedModel& loaded, std::optional<at::ScalarType> type, World& world);

void save_checkpoint(const fs::path& folder, LoadedModel& loaded, const Optimizer& optimizer, const TrainerState& state,
                     const Json& identity, World& world);

TrainerState load_checkpoint(const fs::path& folder, LoadedModel& loaded, const Optimizer& optimizer);

}  // namespace gloam
