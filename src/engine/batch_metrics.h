// A batch's loss, and what its layers found beside their outputs. Everything here is a sum or a maximum, so
// micro-batches and layers may come in any order, but each pair must be added once.
#pragma once

#include "engine/micro_batches.h"

namespace gloam {

class BatchMetrics {
 public:
  BatchMetrics(const Model& model, const LossTerms& terms, const Batch& batch);

  // What a layer's summed indexer loss, and the MTP block's summed loss, are multiplied by in the whole loss.
  double indexer_weight(int64_t layer) const { return terms_.indexer_coefficient * share_of_indexer(layer) / tokens_; }
  double mtp_weight() const { return terms_.mtp_coefficient / mtp_labels_; }

  // `mtp_loss` is summed over the micro-batch, and undefined for all layers but the MTP block's.
  void add_layer(int64_t layer, const LabelledMicroBatch& packed, const SideResults& side, const Choices& choices,
                 const Tensor& mtp_loss);

  // Joins the counts of all ranks. What follows is for afterwards, and is the same on all of them.
  void finish();
  void set_language_loss(double loss, Tensor logprobs) {
    language_loss_ = loss;
    logprobs_ = std::move(logprobs);
  }

  // The language loss, or the indexers' if they train alone.
  double loss() const { return terms_.language ? language_loss_ : indexer_loss(); }
  // With the auxiliary losses, each times its coefficient.
  double whole_loss() const;

  const Tensor& logprobs() const { return logprobs_; }   // as Engine::logprobs gives them
  const Tensor& peak_logits() const { return peaks_; }   // [layers in use, heads], -inf where there is no such head
  const Tensor& expert_loads() const { return loads_; }  // [layers in use, experts], int64

  // Its entries in a line of metrics.jsonl, apart from `loss`.
  Json metrics() const;

 private:
  // An indexer's loss and recall are means over the layers that it serves.
  double share_of_indexer(int64_t layer) const;
  double indexer_loss() const;
  double mtp_loss() const { return mtp_loss_.item<double>() / mtp_labels_; }
  Json indexer_recalls() const;

  const Model* model_;
  LossTerms terms_;
  double tokens_;
  double mtp_labels_;
  std::vector<int64_t> indexer_of_;  // for each layer, the one whose selection it uses, or -1
  double language_loss_ = 0;
  Tensor logprobs_;

  // Undefined unless the terms ask for them.
  Tensor peaks_;
  Tensor loads_;
  Tensor indexer_losses_;  // [layers in use]
  Tensor recalls_;         // [layers in use, 2], as ops::attention_recall gives them
  Tensor mtp_loss_;
};

}  // namespace gloam
