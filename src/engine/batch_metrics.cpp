#include "engine/batch_metrics.h"

#include "device/gpu.h"
#include "model/layers/router.h"

namespace gloam {

BatchMetrics::BatchMetrics(const Model& model, const LossTerms& terms, const Batch& batch)
    : model_(&model), terms_(terms), tokens_(static_cast<double>(batch.tokens())), labels_(batch.labelled()) {
  for (int64_t step = 1; step <= model.mtp_steps(); ++step) mtp_labels_.push_back(batch.labelled_ahead(step + 1));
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
  if (terms.language && model.mtp_steps() > 0) mtp_losses_ = at::zeros({model.mtp_steps()}, options);
  if (terms.balance_coefficient > 0) balance_loss_ = at::zeros({}, options);
  if (terms.router_z_coefficient > 0) router_z_loss_ = at::zeros({}, options);
  if (terms.z_coefficient > 0) z_loss_ = at::zeros({}, options);
  if (terms.indexer_coefficient > 0) {
    indexer_losses_ = at::zeros({layers}, options);
    recalls_ = at::zeros({layers, 2}, options);
  }
}

double BatchMetrics::share_of_indexer(int64_t layer) const {
  return 1 / static_cast<double>(std::ranges::count(indexer_of_, indexer_of_[layer]));
}

// The MTP block's losses are means over its steps.
std::vector<BatchMetrics::Term> BatchMetrics::add_layer(int64_t layer, const LabelledMicroBatch& packed,
                                                        const SideResults& side, const Choices& choices,
                                                        const Tensor& mtp_loss) {
  const int64_t step = layer - model_->layers();
  const int64_t index = std::min(layer, model_->layers());
  const double share = step < 0 ? 1 : 1 / static_cast<double>(model_->mtp_steps());
  if (side.peak_logits.defined()) {
    const Tensor own = rows_of(peaks_[index], model_->layer(index).mixer().softmax_heads().own);
    own.copy_(at::fmax(own, side.peak_logits));  // without NaN, on which the ranks' maximum would not agree
  }
  if (loads_.defined() && choices.experts.defined()) {
    Tensor counts = at::ones_like(choices.experts);
    if (step >= 0) counts = counts * rows_of(packed.mtp[step].real_rows, packed.inputs.layout.own_rows()).unsqueeze(1);
    loads_[index].scatter_add_(0, choices.experts.flatten(), counts.flatten());
  }

  std::vector<Term> terms;
  const auto add_mean_over_tokens = [&](const Tensor& total, const Tensor& sum, double part, double coefficient) {
    if (!total.defined() || !sum.defined()) return;
    total.add_(sum.detach(), part);
    terms.push_back({sum, coefficient * part / tokens_});
  };
  if (side.indexer_loss.defined()) {
    add_mean_over_tokens(indexer_losses_[index], side.indexer_loss, share * share_of_indexer(index),
                         terms_.indexer_coefficient);
    recalls_[indexer_of_[index]].add_(side.recall);
  }
  add_mean_over_tokens(balance_loss_, side.balance_loss, share, terms_.balance_coefficient);
  add_mean_over_tokens(router_z_loss_, side.router_z_loss, share, terms_.router_z_coefficient);
  if (!mtp_loss.defined()) return terms;
  // Every tensor-parallel rank has the whole of it.
  if (model_->mesh().tensor.rank() == 0) mtp_losses_[step].add_(mtp_loss.detach());
  terms.push_back({mtp_loss, terms_.mtp_coefficient * share / at_least_one(mtp_labels_[step])});
  return terms;
}

std::array<Tensor*, 7> BatchMetrics::sums() {
  return {&loads_, &indexer_losses_, &recalls_, &mtp_losses_, &balance_loss_, &router_z_loss_, &z_loss_};
}

void BatchMetrics::finish() {
  const Group& ranks = model_->mesh().all;
  if (peaks_.defined()) peaks_ = ranks.all_reduce(peaks_.cpu(), Reduction::kMax);
  for (Tensor* sum : sums()) {
    if (sum->defined()) *sum = ranks.all_reduce(sum->cpu());
  }
}

void BatchMetrics::join(BatchMetrics other) {
  tokens_ += other.tokens_;
  labels_ += other.labels_;
  std::ranges::transform(mtp_labels_, other.mtp_labels_, mtp_labels_.begin(), std::plus());
  for (size_t index = 0; index < sums().size(); ++index) {
    if (Tensor& sum = *sums().at(index); sum.defined()) sum = sum + *other.sums().at(index);
  }
}

double BatchMetrics::indexer_loss() const { return indexer_losses_.sum().item<double>() / tokens_; }

std::vector<std::tuple<const char*, double, double>> BatchMetrics::auxiliary_losses() const {
  std::vector<std::tuple<const char*, double, double>> losses;
  const auto add = [&](const char* key, const Tensor& sums, double count, double coefficient) {
    if (sums.defined()) losses.emplace_back(key, sums.sum().item<double>() / count, coefficient);
  };
  add("indexer_loss", indexer_losses_, tokens_, terms_.indexer_coefficient);
  add("mtp_loss", mtp_losses_.defined() ? mtp_losses_ / index_tensor(mtp_labels_).clamp_min(1) : mtp_losses_,
      static_cast<double>(mtp_labels_.size()), terms_.mtp_coefficient);
  add("balance_loss", balance_loss_, tokens_, terms_.balance_coefficient);
  add("router_z_loss", router_z_loss_, tokens_, terms_.router_z_coefficient);
  add("z_loss", z_loss_, at_least_one(labels_), terms_.z_coefficient);
  return losses;
}

double BatchMetrics::whole_loss() const {
  double sum = terms_.language ? language_loss_ : 0;
  for (const auto& [key, loss, coefficient] : auxiliary_losses()) sum += coefficient * loss;
  return sum;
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
  if (hits_.defined()) line["token_accuracy"] = hits_.sum(at::kDouble).item<double>() / at_least_one(labels_);
  for (const auto& [key, loss, coefficient] : auxiliary_losses()) line[key] = loss;
  if (recalls_.defined()) line["indexer_recall"] = indexer_recalls();
  if (peaks_.defined()) line["max_attention_logit"] = peaks_.max().item<double>();
  if (loads_.defined()) {
    const Tensor loads = loads_.index_select(0, loads_.any(1).nonzero().flatten()).to(at::kDouble);
    line["max_expert_load"] = (loads.amax(1) / loads.mean(1)).max().item<double>();
    line["idle_experts"] = (loads == 0).sum().item<int64_t>();
  }
  return line;
}

}  // namespace gloam
