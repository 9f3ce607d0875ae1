#include "engine/batch_metrics.h"

#include "device/gpu.h"
#include "model/layers/router.h"

namespace gloam {

BatchMetrics::BatchMetrics(const Model& model, const LossTerms& terms, const Batch& batch)
    : model_(&model),
      terms_(terms),
      tokens_(static_cast<double>(batch.tokens())),
      mtp_labels_(static_cast<double>(std::max<int64_t>(batch.labelled_two_ahead(), 1))) {
  const int64_t layers = model.layers_in_use();
  int64_t heads = 0;
  int64_t experts = 0;
  int64_t newest_indexer = -1;
  for (int64_t index = 0; index < layers; ++index) {
    const DecoderLayer& layer = model.layer(index);
    heads = std::max(heads, layer.mixer().softmax_heads().count);
    if (const Router* router = layer.mlp().router()) experts = router->experts();
    if (layer.mixer().selector() == Selector::kOwnIndexer) newest_indexer = index;
    indexer_of_.push_back(layer.mixer().selector() == Selector::kNone ? -1 : newest_indexer);
  }
  const at::TensorOptions options = at::device(compute_device()).dtype(at::kDouble);
  if (terms.peak_logits) peaks_ = at::full({layers, heads}, -INFINITY, options.dtype(at::kFloat));
  if (terms.expert_loads && experts > 0) loads_ = at::zeros({layers, experts}, options.dtype(at::kLong));
  if (terms.mtp_coefficient > 0) mtp_loss_ = at::zeros({}, options);
  if (terms.indexer_coefficient > 0) {
    indexer_losses_ = at::zeros({layers}, options);
    recalls_ = at::zeros({layers, 2}, options);
  }
}

double BatchMetrics::share_of_indexer(int64_t layer) const {
  return 1 / static_cast<double>(std::ranges::count(indexer_of_, indexer_of_[layer]));
}

void BatchMetrics::add_layer(int64_t layer, const LabelledMicroBatch& packed, const SideResults& side,
                             const Choices& choices, const Tensor& mtp_loss) {
  if (side.peak_logits.defined()) {
    const Tensor own = rows_of(peaks_[layer], model_->layer(layer).mixer().softmax_heads().own);
    own.copy_(at::fmax(own, side.peak_logits));  // without NaN, on which the ranks' maximum would not agree
  }
  if (side.indexer_loss.defined()) {
    indexer_losses_[layer].add_(side.indexer_loss.detach(), share_of_indexer(layer));
    recalls_[indexer_of_[layer]].add_(side.recall);
  }
  if (loads_.defined() && choices.experts.defined()) {
    Tensor counts = at::ones_like(choices.experts);
    if (layer == model_->layers() && packed.mtp) {
      counts = counts * rows_of(packed.mtp->real_rows, packed.inputs.layout.own_rows()).unsqueeze(1);
    }
    loads_[layer].scatter_add_(0, choices.experts.flatten(), counts.flatten());
  }
  // Every tensor-parallel rank has the whole of it.
  if (mtp_loss.defined() && model_->mesh().tensor.rank() == 0) mtp_loss_.add_(mtp_loss.detach());
}

void BatchMetrics::finish() {
  const Group& ranks = model_->mesh().all;
  if (peaks_.defined()) peaks_ = ranks.all_reduce(peaks_.cpu(), Reduction::kMax);
  for (Tensor* sums : {&loads_, &indexer_losses_, &recalls_, &mtp_loss_}) {
    if (sums->defined()) *sums = ranks.all_reduce(sums->cpu());
  }
}

double BatchMetrics::indexer_loss() const { return indexer_losses_.sum().item<double>() / tokens_; }

double BatchMetrics::whole_loss() const {
  return (terms_.language ? language_loss_ : 0) +
         (indexer_losses_.defined() ? terms_.indexer_coefficient * indexer_loss() : 0) +
         (mtp_loss_.defined() ? terms_.mtp_coefficient * mtp_loss() : 0);
}

// By the indexer's layer. It is empty if no query had to leave a token out.
Json BatchMetrics::indexer_recalls() const {
  Json recalls = Json::object();
  for (const int64_t layer : to_vector(recalls_.select(1, 1).nonzero())) {
    recalls[concat(layer)] = (recalls_[layer][0] / recalls_[layer][1]).item<double>();
  }
  return recalls;
}

Json BatchMetrics::metrics() const {
  Json line = Json::object();
  if (indexer_losses_.defined()) line.update({{"indexer_loss", indexer_loss()}, {"indexer_recall", indexer_recalls()}});
  if (mtp_loss_.defined()) line["mtp_loss"] = mtp_loss();
  if (peaks_.defined()) line["max_attention_logit"] = peaks_.max().item<double>();
  if (loads_.defined()) {
    const Tensor loads = loads_.index_select(0, loads_.any(1).nonzero().flatten()).to(at::kDouble);
    line["max_expert_load"] = (loads.amax(1) / loads.mean(1)).max().item<double>();
    line["idle_experts"] = (loads == 0).sum().item<int64_t>();
  }
  return line;
}

}  // namespace gloam
