#include "tasks/evaluate.h"

#include "base/progress.h"
#include "methods/method.h"
#include "tasks/job.h"
#include "tasks/logprobs_file.h"

namespace gloam {
namespace {

// The labels' log-probabilities or hits, from those of the next tokens. Undefined, if some label is not the next token.
Tensor of_labels(const Batch& batch, const Tensor& of_next_tokens) {
  Tensor logprobs = of_next_tokens.clone();
  auto* value = logprobs.data_ptr<float>();
  for (const Sample& sample : batch.samples()) {
    for (int64_t position = 1; position < sample.size(); ++position) {
      if (sample.labels[position] == kNoLabel) {
        value[position - 1] = 0;
      } else if (sample.labels[position] != sample.ids[position]) {
        return {};
      }
    }
    value += sample.size();
  }
  return logprobs;
}

bool is_rejected(const Dataset& dataset, int64_t index) {
  if (dataset.example() == Example::kVerdict) return !dataset.facts(index).at("desirable").get<bool>();
  return dataset.example() == Example::kPair && index % 2 == 1;
}

}  // namespace

Losses evaluate(const JobSettings& settings, const std::optional<fs::path>& logprobs, World& world) {
  std::optional<LogprobsFile> file;
  if (logprobs && world.leads()) file.emplace(*logprobs);
  Job job(settings, world);
  const Dataset& dataset = job.dataset();
  require(logprobs || dataset.has_labels(),
          "no token of the dataset carries loss. `gloam preview` shows the samples as the model sees them.");
  Engine& engine = job.engine();

  Losses result;
  Progress progress("sample", dataset.size());
  for (int64_t done = 0; done < dataset.size();) {
    const Batch batch = next_batch(dataset, done, engine);
    Scores scores;
    if (logprobs) {
      scores = engine.score(batch, {Predict::kEveryToken});
      require(scores.logprobs.isfinite().all().item<bool>(), "a log-probability is not finite, at or after ",
              dataset.origin(done), ". Check the model's weights.");
      if (file) file->add(batch, scores.logprobs);
      scores = {of_labels(batch, scores.logprobs), of_labels(batch, scores.hits)};
    }
    if (!scores.logprobs.defined()) scores = engine.score(batch);
    require(scores.logprobs.isfinite().all().item<bool>(), "the loss is not finite, at or after ", dataset.origin(done),
            ". Check the model's weights.");
    for (int64_t index = 0; const Sample& sample : batch.samples()) {
      const Range rows = batch.tokens_of(index++);
      Evaluation& side = is_rejected(dataset, done++) ? result.rejected : result.preferred;
      side.add(sample, rows_of(scores.logprobs, rows));
      side.add_hits(rows_of(scores.hits, rows));
    }
    progress.update(done, batch.tokens(), result.preferred.loss());
  }
  require_unchanged_mappings();
  if (file) file->finish();
  return result;
}

Json evaluate_answers(const JobSettings& settings, World& world) {
  Job job(settings, world);
  Scorer scorer(job.engine());
  Json metrics{{"prompts", job.dataset().examples()}};
  metrics.update(make_method(settings.method, job.engine(), {world, settings.data.text_options, {}})
                     ->evaluate(scorer, job.dataset(), {1, 1}));
  return metrics;
}

}  // namespace gloam
