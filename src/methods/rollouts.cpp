#include "methods/rollouts.h"

namespace gloam {
namespace {

constexpr size_t kMostBytesShown = 1000;

// A long text loses its middle, since an answer's result comes at its end.
Json shortened(const Json& value) {
  if (!value.is_string() || value.get_ref<const std::string&>().size() <= kMostBytesShown) return value;
  const auto& text = value.get_ref<const std::string&>();
  const auto character_at = [&](size_t at) {
    while ((static_cast<unsigned char>(text[at]) & 0xC0U) == 0x80U) --at;
    return at;
  };
  return concat(text.substr(0, character_at(kMostBytesShown / 2)), " […] ",
                text.substr(character_at(text.size() - kMostBytesShown / 2)));
}

// The best and the worst answer of the first group in which they differ. Without rewards, the first answer.
Json answers_to_show(const Verdicts& verdicts) {
  const Tensor& rewards = verdicts.rewards;
  const auto shown = [&](int64_t group, int64_t answer) {
    const int64_t each = std::ssize(verdicts.texts) / std::ssize(verdicts.questions);
    Json entry{{"prompt", shortened(verdicts.questions.at(group))},
               {"answer", shortened(verdicts.texts.at(group * each + answer))}};
    if (rewards.defined()) entry["reward"] = rewards[group][answer].item<double>();
    return entry;
  };
  if (!rewards.defined() || idle_groups(rewards).all().item<bool>()) return Json::array({shown(0, 0)});
  const int64_t group = to_vector(idle_groups(rewards).logical_not().nonzero()).front();
  return Json::array({shown(group, rewards[group].nan_to_num(-INFINITY).argmax().item<int64_t>()),
                      shown(group, rewards[group].nan_to_num(INFINITY).argmin().item<int64_t>())});
}

Json metrics_of(std::span<const AnswerGroup> groups, const Verdicts& verdicts) {
  Json metrics = Json::object();
  if (const Tensor& rewards = verdicts.rewards; rewards.defined()) {
    metrics["reward"] = rewards.nanmean().item<double>();
    if (const auto unscored = rewards.isnan().sum().item<int64_t>(); unscored > 0) metrics["unscored"] = unscored;
    if (rewards.size(1) > 1) {
      metrics["reward_std"] = deviations(rewards).nanmean().item<double>();
      metrics["idle_groups"] = idle_groups(rewards).sum().item<int64_t>();
    }
  }
  metrics.update(verdicts.metrics);
  double count = 0;
  double tokens = 0;
  double cut = 0;
  for (const AnswerGroup& group : groups) {
    for (const Answer& answer : group.answers) {
      ++count;
      tokens += static_cast<double>(answer.ids.size());
      cut += answer.finish == Finish::kLength ? 1 : 0;
    }
  }
  metrics.update({{"answer_tokens", tokens / count}, {"cut_share", cut / count}});
  if (!verdicts.texts.front().is_null()) metrics["answers"] = answers_to_show(verdicts);
  return metrics;
}

TokenRow row_of(const Prompt& prompt, const Answer& answer) {
  TokenRow row{{prompt.ids.begin(), prompt.ids.end()}, std::vector(prompt.ids.size(), kNoLabel)};
  for (std::vector<int32_t>* tokens : {&row.ids, &row.labels}) {
    tokens->insert(tokens->end(), answer.ids.begin(), answer.ids.end());
  }
  return row;
}

}  // namespace

Experience experience_of(const Dataset& dataset, std::span<const AnswerGroup> groups, const Verdicts& verdicts,
                         Moment moment) {
  const auto rows = std::make_shared<std::vector<TokenRow>>();
  rows->reserve(verdicts.texts.size());  // samples point into it
  Experience experience{.drawn = rows, .rewards = verdicts.rewards, .metrics = metrics_of(groups, verdicts)};
  for (const auto& [example, prompt, answers] : groups) {
    for (const Answer& answer : answers) {
      const int64_t index = std::ssize(*rows);
      const TokenRow& row = rows->emplace_back(row_of(prompt, answer));
      const Tensor logprobs = at::constant_pad_nd(at::tensor(answer.logprobs), {std::ssize(prompt.ids), 0});
      experience.samples.push_back({row.ids, row.labels, {{kSamplerColumn, logprobs}}});
      Json& line = experience.rollouts.emplace_back(Json{{"step", moment.step},
                                                         {"row", dataset.row_number(example) - 1},
                                                         {"source", dataset.origin(example)},
                                                         {"input_ids", row.ids},
                                                         {"labels", row.labels},
                                                         {"logprobs", answer.logprobs}});
      if (verdicts.rewards.defined()) line["reward"] = verdicts.rewards.flatten()[index].item<double>();
      if (!verdicts.texts[index].is_null()) line["completion"] = verdicts.texts[index];
    }
  }
  return experience;
}

}  // namespace gloam
