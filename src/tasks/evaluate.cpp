#include "tasks/evaluate.h"

#include "base/progress.h"
#include "objectives/sft.h"
#include "tasks/job.h"
#include "tasks/logprobs_file.h"

namespace gloam {
namespace {

constexpr int64_t kMicroBatchesPerStage = 2;  // in one batch, so that a pipeline is busy for most of it
// For each context rank. A step bounds the micro-batches of training, but here nothing else would.
constexpr int64_t kMostMicroBatchTokens = 65536;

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

Batch next_batch(const Dataset& dataset, int64_t first, const Engine& engine) {
  int64_t room = tokens_to_score_at_once(engine, dataset.longest());
  std::vector<Sample> samples;
  for (int64_t index = first; index < dataset.size() && room > 0; ++index) {
    samples.push_back(dataset.sample(index));
    room -= samples.back().size();
  }
  return Batch(std::move(samples));
}

double summed_loss(const Batch& batch, Engine& engine) {
  return -engine.logprobs(batch).sum(at::kDouble).item<double>();
}

void add(Evaluation& total, const Batch& batch, double loss) {
  total.samples += std::ssize(batch.samples());
  total.tokens += batch.tokens();
  total.labelled_tokens += batch.labelled();
  total.summed_loss += loss;
}

}  // namespace

int64_t tokens_to_score_at_once(const Engine& engine, int64_t longest_sample) {
  const Mesh& mesh = engine.model().mesh();
  const int64_t micro_batch = std::min(engine.micro_batch_tokens(), kMostMicroBatchTokens * mesh.context.size());
  return std::max(micro_batch, longest_sample) * mesh.data.size() * mesh.pipeline.size() * kMicroBatchesPerStage;
}

Evaluation measure_loss(const Dataset& dataset, Engine& engine) {
  Evaluation result;
  while (result.samples < dataset.size()) {
    const Batch batch = next_batch(dataset, result.samples, engine);
    add(result, batch, summed_loss(batch, engine));
  }
  return result;
}

double measure_objective(const Dataset& dataset, bool needs_labels, Engine& engine) {
  double sum = 0;
  double tokens = 0;
  for (int64_t first = 0; first < dataset.size();) {
    const Batch batch = next_batch(dataset, first, engine);
    first += std::ssize(batch.samples());
    if (needs_labels && batch.labelled() == 0) continue;
    sum += engine.backward(batch, Sft(batch)).whole_loss() * static_cast<double>(batch.tokens());
    engine.discard_gradients();
    tokens += static_cast<double>(batch.tokens());
  }
  return sum / tokens;
}

Evaluation evaluate(const JobSettings& settings, const std::optional<fs::path>& logprobs, World& world) {
  std::optional<LogprobsFile> file;
  if (logprobs && world.leads()) file.emplace(*logprobs);
  Job job(settings, world);
  const Dataset& dataset = job.dataset();
  require(logprobs || dataset.has_labels(),
          "no token of the dataset carries loss. `gloam preview` shows the samples as the model sees them.");
  Engine& engine = job.engine();

  Evaluation result;
  Progress progress("sample", dataset.size());
  while (result.samples < dataset.size()) {
    const Batch batch = next_batch(dataset, result.samples, engine);
    std::optional<double> loss;
    if (logprobs) {
      const Tensor scores = engine.logprobs(batch, {Predict::kEveryToken});
      require(scores.isfinite().all().item<bool>(), "a log-probability is not finite, at or after ",
              dataset.origin(result.samples), ". Check the model's weights.");
      if (file) file->add(batch, scores);
      loss = loss_from_next_tokens(batch, scores);
    }
    const double sum = loss ? *loss : summed_loss(batch, engine);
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
