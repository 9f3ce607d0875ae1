#include "train/evaluate.h"

#include <fstream>

#include "base/progress.h"
#include "data/sources.h"
#include "train/job.h"
#include "train/pass_size.h"

namespace gloam {
namespace {

constexpr int64_t kPassesPerStage = 2;  // in one batch, so that a pipeline is busy for most of it

class LogprobsFile {
 public:
  LogprobsFile(fs::path path, const std::vector<fs::path>& datasets)
      : path_(std::move(path)),
        draft_(fs::is_other(path_) ? path_ : staging_path(path_)) {  // a pipe is written directly
    require(!fs::is_directory(path_), "--logprobs ", path_.string(), " is a folder, but must be a file.");
    for (const fs::path& source : datasets) {
      for (const fs::path& dataset : local_data_files(source)) {
        require(draft_ == path_ || !lies_within(path_, dataset), "--logprobs would replace the dataset ",
                dataset.string(), ".");
      }
    }
    stream_.open(draft_);
    require_system(stream_.good(), "cannot write ", path_.string());
  }
  LogprobsFile(const LogprobsFile&) = delete;
  LogprobsFile& operator=(const LogprobsFile&) = delete;
  ~LogprobsFile() {
    std::error_code already_renamed;
    if (draft_ != path_) fs::remove(draft_, already_renamed);
  }

  void add(const Batch& batch, const Tensor& logprobs) {
    const auto* values = logprobs.const_data_ptr<float>();
    for (int64_t sample = 0; sample < std::ssize(batch.samples()); ++sample) {
      const Range tokens = batch.tokens_of(sample);
      stream_ << to_line({{"logprobs", std::vector(values + tokens.begin, values + tokens.end - 1)}}) << '\n';
    }
  }

  void finish() {
    stream_.close();
    require_system(stream_.good(), "cannot write ", path_.string());
    if (draft_ != path_) fs::rename(draft_, fs::weakly_canonical(path_));
  }

 private:
  fs::path path_;
  fs::path draft_;
  std::ofstream stream_;
};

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
  int64_t room = std::max(pass_tokens, dataset.longest()) * mesh.data.size() * mesh.pipeline.size() * kPassesPerStage;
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

Evaluation evaluate(const JobSettings& settings, const std::optional<fs::path>& logprobs, World& world) {
  std::optional<LogprobsFile> file;
  if (logprobs && world.leads()) file.emplace(*logprobs, settings.data.sources);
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
  if (file) file->finish();
  return result;
}

}  // namespace gloam
