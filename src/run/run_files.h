// The names in a run's --output-dir, and which of the files there gloam wrote. It removes and replaces no others.
#pragma once

#include "base/json.h"

namespace gloam {

inline constexpr const char* kMetricsFile = "metrics.jsonl";
inline constexpr const char* kRolloutsFile = "rollouts.jsonl";
inline constexpr const char* kRunFile = "run.json";
inline constexpr const char* kRecipeFile = "resolved-recipe.yaml";
inline constexpr const char* kReportFile = "report.html";
inline constexpr const char* kEventsFolder = "tensorboard";
inline constexpr const char* kBestLink = "best";

fs::path final_folder(const fs::path& output);
fs::path profile_folder(const fs::path& output);
fs::path checkpoint_folder(const fs::path& output, int64_t step);

std::optional<int64_t> checkpoint_step(const fs::path& path);

// Whether run.json is there, and is gloam's.
bool has_run_file(const fs::path& output);

// Most runs write no rollouts.jsonl, so a user may keep one beside them. This key of run.json tells the two apart.
inline constexpr const char* kRolloutsKey = "has_rollouts";
bool has_own_rollouts(const fs::path& output);

struct RunFiles {
  std::vector<fs::path> results;    // what gloam wrote
  std::vector<fs::path> strangers;  // what it did not, under a name that a run needs
};

// The names that only some runs need.
struct ExtraNames {
  bool best_link = false;
  bool rollouts = false;
};

RunFiles find_run_files(const fs::path& output, ExtraNames needs);

// The files in a result that gloam did not put there, such as a model card.
std::vector<fs::path> additions_to(const fs::path& result);

// Copies them into the staged folder that is about to replace the result, since they may have come during the run.
void carry_additions_over(const fs::path& result);

// Fails unless there are none.
void refuse_strangers(const std::vector<fs::path>& files);

// One with additions is not for this.
void remove_result(const fs::path& result);

// Removes what interrupted saves have left.
void remove_remnants(const fs::path& output);

}  // namespace gloam
