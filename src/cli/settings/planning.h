#pragma once

#include "cli/options.h"
#include "plan/layout_search.h"
#include "tasks/settings.h"

namespace gloam::cli {

// The layout of the options as they are given.
Layout asked_layout(const Options& options, const TrainSettings& settings);
const Card& planned_card(const Options& options);
Capacity planned_capacity(const Options& options, const Layout& layout);
Hardware planned_hardware(const Options& options, const Layout& layout, const Capacity& capacity);
Freedom open_choices(const Options& options, const Layout& asked);

}  // namespace gloam::cli
