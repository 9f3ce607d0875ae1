#include "methods/rewards.h"

#include "base/random.h"

namespace gloam {

Rewards::Rewards(const OnPolicySettings& settings, const fs::path& model, const Json& text_options,
                 GoBetween& go_between)
    : go_between_(&go_between),
      text_{{"model", model.string()}, {"options", text_options}},
      weights_(settings.rewards.weights) {
  Json request{{"op", "begin_rollouts"},
               {"stop_tokens", settings.stop_tokens},
               {"rewards", settings.rewards.functions},
               {"reward_timeout", settings.rewards.timeout}};
  request.update(text_);
  const Json result = go_between.ask(request);
  result.at("reward_names").get_to(names_);
  result.at("stop_ids").get_to(stop_ids_);
  fingerprint_ = go_between.world().from_leader([&] {
    uint64_t hash = 0;
    for (const std::string& function : settings.rewards.functions) {
      const size_t colon = function.rfind(':');
      if (colon != std::string::npos) hash = derive(hash, read_file(function.substr(0, colon)));
    }
    return hash;
  });
}

// A function may have no opinion of an answer. The others' scores then stand alone.
Verdicts Rewards::judge(const Dataset& dataset, std::span<const AnswerGroup> groups, Moment moment) {
  Json request{{"op", "reward"}, {"step", moment.step}, {"max_steps", moment.steps}};
  request.update(text_);
  for (const auto& [example, prompt, answers] : groups) {
    Json group{{"source", dataset.origin(example)}, {"prompt_ids", prompt.ids}, {"facts", dataset.facts(example)}};
    for (const Answer& answer : answers) {
      group["answers"].push_back({{"ids", answer.ids}, {"stopped", answer.finish == Finish::kStop}});
    }
    request["groups"].push_back(std::move(group));
  }
  const Json result = go_between_->ask(request);
  Verdicts verdicts{{}, Json::object(), result.at("questions"), result.at("texts")};
  if (names_.empty()) return verdicts;

  Tensors weighted;
  for (size_t function = 0; function < names_.size(); ++function) {
    std::vector<double> values;
    for (const Json& score : result.at("scores").at(function)) {
      values.push_back(score.is_null() ? NAN : score.get<double>());
    }
    const Tensor scores = at::tensor(values, at::kDouble);
    weighted.push_back(scores * weights_[function]);
    if (names_.size() > 1) verdicts.metrics["rewards/" + names_[function]] = scores.nanmean().item<double>();
  }
  for (const auto& item : result.at("metrics").items()) verdicts.metrics["logged/" + item.key()] = item.value();
  const Tensor all = at::stack(weighted);
  verdicts.rewards = all.nansum(0).masked_fill(all.isnan().all(0), NAN).view({std::ssize(groups), -1});
  return verdicts;
}

}  // namespace gloam
