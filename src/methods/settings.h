// What --objective and its options ask for.
#pragma once

#include <variant>

#include "engine/sampling.h"
#include "objectives/advantages.h"
#include "objectives/policy.h"
#include "objectives/preference.h"

namespace gloam {

struct RewardSettings {
  std::vector<std::string> functions;  // FILE.py:FUNCTION, or the name of one that gloam ships
  std::vector<double> weights{};       // one for each
  Scaling scaling;
  double timeout;  // in seconds
};

struct OnPolicySettings {
  static constexpr int64_t kUsualAnswersPerReplica = 64;  // in flight

  PolicySettings loss;
  int64_t updates_per_step;
  Sampling sampling;                   // its seed is the run's
  Json stop_tokens;                    // beside the model's own: ids, or spellings
  std::optional<std::string> sampler;  // a server's URL
  bool replays_routing;
  RewardSettings rewards;              // no functions under distillation
  std::optional<std::string> teacher;  // a folder, a hub id or a server's URL
  double server_timeout;               // in seconds
};

struct SupervisedSettings {};

using MethodSettings = std::variant<SupervisedSettings, PreferenceSettings, OnPolicySettings>;

inline bool is_url(std::string_view text) { return text.starts_with("http://") || text.starts_with("https://"); }

}  // namespace gloam
