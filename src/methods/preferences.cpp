#include "methods/preferences.h"

namespace gloam {
namespace {

constexpr LogprobsOptions kReference{.starting_values = true};

// One sample's prompt with another's completion, which starts at its first label.
TokenRow mismatched(const Sample& asking, const Sample& answering) {
  const Sample prompt = asking.first(asking.first_labelled());
  const Sample completion = answering.part(answering.first_labelled(), answering.size() - answering.first_labelled());
  TokenRow row{{prompt.ids.begin(), prompt.ids.end()}, std::vector(prompt.size(), kNoLabel)};
  row.ids.insert(row.ids.end(), completion.ids.begin(), completion.ids.end());
  row.labels.insert(row.labels.end(), completion.labels.begin(), completion.labels.end());
  return row;
}

// The mean gain of each prompt with the completion of the sample before it, over the whole step.
double kto_baseline(const std::vector<Sample>& samples, Scorer& scorer) {
  std::vector<TokenRow> rows;
  rows.reserve(samples.size());
  const Sample* before = &samples.back();
  for (const Sample& sample : samples) rows.push_back(mismatched(sample, *std::exchange(before, &sample)));
  const Batch batch = batch_of(rows);
  const Tensor current = scorer.logprobs(batch, {});
  const Tensor gains = current - scorer.logprobs(batch, kReference);
  return std::max(gains.sum(at::kDouble).item<double>() / static_cast<double>(rows.size()), 0.0);
}

}  // namespace

Experience Preferences::gather(Engine& /*engine*/, const Dataset& dataset, std::span<const int64_t> examples,
                               Moment /*moment*/) {
  Experience experience{dataset.samples_of(examples)};
  if (settings_.loss != Preference::kKto) return experience;
  std::vector<int64_t> desirable;
  for (const int64_t index : examples) desirable.push_back(dataset.facts(index).at("desirable").get<bool>() ? 1 : 0);
  experience.desirable = index_tensor(desirable, at::kCPU, at::kBool);
  return experience;
}

Lesson Preferences::prepare(const Experience& experience, Scorer& scorer) const {
  const Batch batch(experience.samples);
  const Tensor reference = settings_.has_reference() ? scorer.logprobs(batch, kReference) : Tensor();
  if (settings_.loss != Preference::kKto) return {batch, std::make_unique<PairLoss>(settings_, batch, reference)};
  const double baseline = kto_baseline(experience.samples, scorer);
  return {batch, std::make_unique<KtoLoss>(settings_, batch, reference, experience.desirable, baseline)};
}

Json Preferences::evaluate(Scorer& scorer, const Dataset& dataset, Moment moment) {
  // KTO's baseline takes neighbours for strangers, and in a file they often share their prompt.
  const auto seed = settings_.loss == Preference::kKto ? std::optional<uint64_t>(0) : std::nullopt;
  const std::vector<int64_t> examples = SampleOrder({{dataset.examples(), 1}}, seed).first(dataset.examples());
  const Experience experience = gather(scorer.engine(), dataset, examples, moment);
  const Lesson lesson = prepare(experience, scorer);
  const Tensor logprobs = scorer.logprobs(lesson.batch, {});
  Json metrics{{"loss", lesson.objective->loss(logprobs)}, {"labelled_tokens", lesson.batch.labelled()}};
  metrics.update(lesson.objective->review(logprobs));
  return metrics;
}

}  // namespace gloam
