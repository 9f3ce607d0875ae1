#include "tasks/evaluate.h"

#include "base/progress.h"
#include "tasks/job.h"
#include "tasks/logprobs_file.h"
#include "plan/micro_batch_size.h"

namespace gloam {
namespace {

constexpr int64_t kPassesPerStage = 2;  // in one batch, so that a pipeline is busy for most of it
// For each context rank. A step bounds the passes of training, but here one could otherwise take the whole dataset.
constexpr int64_t kMostPassTokens = 65536;

// The summed loss, from the log-probabilities of the next tokens. Nothing, if some label is not the next token.
std::optional<double> loss_from_next_tokens(const Batch& batch, const Tensor& logprobs) {
  const auto* value = logprobs.const_data_ptr<float>();
  double sum = 0;
  for (const Sample& sample : batch.samples()) {
    for (int64_t position = 1; position < sample.size(); ++position) {
      if (sample.labels[position] == kNoLabel) continue;
      if (sample.labels[position] != sample.ids[position]) return std::nullopt;
      sum -= value[position - 1];
    }
    value += sample.size();
  }
  return sum;
}

// The samples from `first` on that keep every rank busy.
Batch next_batch(const Dataset& dataset, int64_t first, const Mesh& mesh, int64_t pass_tokens) {
  const int64_t pass = std::min(pass_tokens, kMostPassTokens * mesh.context.size());
  int64_t room = std::max(pass, dataset.longest()) * mesh.data.size() * mesh.pipeline.size() * kPassesPerStage;
  std::vector<Sample> samples;
  for (int64_t index = first; index < dataset.size() && room > 0; ++index) {
    samples.push_back(dataset.sample(index));
    room -= samples.back().size();
  }
  return Batch(std::move(samples));
}

double summed_loss(const Batch& batch, Stepper& stepper) {
  return -stepper.score(batch, Predict::kLabels).sum(at::kDouble).item<double>();
}

void add(Evaluation& total, const Batch& batch, double loss) {
  total.samples += std::ssize(batch.samples());
  total.tokens += batch.tokens();
  total.labelled_tokens += batch.labelled();
  total.summed_loss += loss;
}

}  // namespace

Evaluation measure_loss(const Dataset& dataset, Stepper& stepper, const Mesh& mesh, int64_t pass_tokens) {
  Evaluation result;
  while (result.samples < dataset.size()) {
    const Batch batch = next_batch(dataset, result.samples, mesh, pass_tokens);
    add(result, batch, summed_loss(batch, stepper));
  }
  return result;
}

double measure_objective(const Dataset& dataset, const Objective& objective, Stepper& stepper, const Mesh& mesh,
                         int64_t pass_tokens) {
  double sum = 0;
  double tokens = 0;
  for (int64_t first = 0; first < dataset.size();) {
    const Batch batch = next_batch(dataset, first, mesh, pass_tokens);
    first += std::ssize(batch.samples());
    if (objective.language && batch.labelled() == 0) continue;
    sum += stepper.differentiate(batch, objective).whole_loss() * static_cast<double>(batch.tokens());
    tokens += static_cast<double>(batch.tokens());
  }
  return sum / tokens;
}

Evaluation evaluate(const JobSettings& settings, const std::optional<fs::path>& logprobs, World& world) {
  std::optional<LogprobsFile> file;
  if (logprobs && world.leads()) file.emplace(*logprobs);
  Job job(settings, {}, world);
  const Dataset& dataset = job.dataset();
  require(logprobs || dataset.has_labels(),
          "no token of the dataset carries loss. `gloam preview` shows the samples as the model sees them.");
  Stepper stepper(job.model(), job.execution());

  Evaluation result;
  Progress progress("sample", dataset.size());
  while (result.samples < dataset.size()) {
    const Batch batch =
        next_batch(dataset, result.samples, job.model().mesh(), pass_tokens(job.execution(), job.model()));
    std::optional<double> loss;
    if (logprobs) {
      const Tensor scores = stepper.score(batch, Predict::kEveryToken);
      require(scores.isfinite().all().item<bool>(), "a log-probability is not finite, at or after ",
              dataset.origin(result.samples), ". Check the model's weights.");
      if (file) file->add(batch, scores);
      loss = loss_from_next_tokens(batch, scores);
    }
    const double sum = loss ? *loss : summed_loss(batch, stepper);
    require(std::isfinite(sum), "the loss is not finite, at or after ", dataset.origin(result.samples),
            ". Check the model's weights.");
    add(result, batch, sum);
    progress.update(result.samples, batch.tokens(), result.loss());
  }
  require_unchanged_mappings();
  if (file) file->finish();
  return result;
}

}  // namespace gloam
