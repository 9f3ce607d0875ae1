#include "engine/starting_values.h"

#include "device/gpu.h"

namespace gloam {

// In float32, as trained values are, so that the result has the bits of the first step's.
StartingValues::StartingValues(LoadedModel& loaded, int64_t unit) {
  const bool is_head = unit == loaded.model().head_unit();
  for (Parameter* parameter : loaded.model().registry().held()) {
    if (!parameter->changes() || (parameter->unit != unit && !(parameter->tied && is_head))) continue;
    Tensors slices;
    for (const Parameter* member : parameter->members.empty() ? std::vector{parameter} : parameter->members) {
      slices.push_back(member->placement.slice.cut(loaded.starting_values(*member)).to_float32());
    }
    others_.emplace_back(parameter, at::cat(slices).to(compute_device()));
  }
  swap();
}

void StartingValues::swap() {
  for (auto& [parameter, other] : others_) std::swap(parameter->working, other);
}

}  // namespace gloam
