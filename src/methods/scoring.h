// Running a model forward over any amount of data.
#pragma once

#include "data/dataset.h"
#include "engine/engine.h"

namespace gloam {

// Enough to keep every rank busy.
int64_t tokens_to_score_at_once(const Engine& engine, int64_t longest_sample);

// So many tokens of the dataset, in whole samples, from the sample `first` on.
Batch next_batch(const Dataset& dataset, int64_t first, const Engine& engine);

// A method asks for log-probabilities through this, so that a client can record or replay its passes.
class Scorer {
 public:
  explicit Scorer(Engine& engine) : engine_(&engine) {}
  Scorer(const Scorer&) = delete;
  Scorer& operator=(const Scorer&) = delete;
  virtual ~Scorer() = default;

  Engine& engine() const { return *engine_; }

  // As the engine's, but in parts of bounded size.
  virtual Tensor logprobs(const Batch& batch, const LogprobsOptions& options);

 private:
  Engine* engine_;
};

struct Evaluation {
  int64_t samples = 0;
  int64_t tokens = 0;
  int64_t labelled_tokens = 0;
  double summed_loss = 0;
  double hits = 0;

  // logprobs: [the sample's rows], 0 where they predict no label
  void add(const Sample& sample, const Tensor& logprobs);
  void add_hits(const Tensor& of_rows) { hits += of_rows.sum(at::kDouble).item<double>(); }

  double accuracy() const { return hits / static_cast<double>(labelled_tokens); }
  double loss() const { return summed_loss / static_cast<double>(labelled_tokens); }
};

// SFT's loss with the auxiliary losses, as a mean over the tokens. It discards the engine's gradients.
double measure_objective(const Dataset& dataset, bool needs_labels, Engine& engine);

}  // namespace gloam
