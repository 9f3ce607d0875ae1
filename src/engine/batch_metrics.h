// A batch's loss, and what its layers found beside their outputs. Everything here is a sum or a maximum, so
// micro-batches and layers may come in any order, but each pair must be added once.
#pragma once

#include "engine/micro_batches.h"

namespace gloam {

class BatchMetrics {
 public:
  BatchMetrics(const Model& model, const LossTerms& terms, const Batch& batch);

  // A sum over some rows, which may be undefined, and what it is multiplied by in the whole loss.
  struct Term {
    Tensor sum;
    double weight;
  };

  // Returns the layer's terms. `layer` is as for Model::layer, and `mtp_loss` is undefined for all but the MTP block.
  std::vector<Term> add_layer(int64_t layer, const LabelledMicroBatch& packed, const SideResults& side,
                              const Choices& choices, const Tensor& mtp_loss);

  double z_weight() const { return terms_.z_coefficient / at_least_one(labels_); }
  void add_z_loss(const Tensor& sum) { z_loss_.add_(sum); }

  // Joins the counts of all ranks. What follows is for afterwards, and is the same on all of them.
  void finish();
  void set_language_loss(double loss, Tensor logprobs, Tensor hits) {
    language_loss_ = loss;
    logprobs_ = std::move(logprobs);
    hits_ = std::move(hits);
  }

  // Makes the auxiliary losses and the recalls those of both batches together.
  void join(BatchMetrics other);

  // The language loss, or the indexers' if they train alone.
  double loss() const { return terms_.language ? language_loss_ : indexer_loss(); }
  // With the auxiliary losses, each times its coefficient.
  double whole_loss() const;

  const Tensor& logprobs() const { return logprobs_; }   // as Engine::logprobs gives them
  const Tensor& hits() const { return hits_; }           // as Engine::score does, if the objective has an accuracy
  const Tensor& peak_logits() const { return peaks_; }   // [layers in use, heads], -inf where there is no such head
  const Tensor& expert_loads() const { return loads_; }  // [layers in use, experts], int64

  // Its entries in a line of metrics.jsonl, apart from `loss`.
  Json metrics() const;

 private:
  static double at_least_one(int64_t count) { return static_cast<double>(std::max<int64_t>(count, 1)); }
  std::array<Tensor*, 7> sums();

  // An indexer's loss and recall are means over the layers that it serves.
  double share_of_indexer(int64_t layer) const;
  double indexer_loss() const;
  // Each by its key in the metrics, with its coefficient.
  std::vector<std::tuple<const char*, double, double>> auxiliary_losses() const;
  Json indexer_recalls() const;

  const Model* model_;
  LossTerms terms_;
  double tokens_;
  int64_t labels_;
  std::vector<int64_t> mtp_labels_;  // by step
  std::vector<int64_t> indexer_of_;  // for each layer, the one whose selection it uses, or -1
  double language_loss_ = 0;
  Tensor logprobs_;
  Tensor hits_;

  // Undefined unless the terms ask for them.
  Tensor peaks_;
  Tensor loads_;
  Tensor indexer_losses_;  // [layers in use]
  Tensor recalls_;         // [layers in use, 2], as ops::attention_recall gives them
  Tensor mtp_losses_;      // [steps]
  Tensor balance_loss_;
  Tensor router_z_loss_;
  Tensor z_loss_;
};

}  // namespace gloam
