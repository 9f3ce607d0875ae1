#include "model/layers/connection.h"

#include "ops/streams.h"

namespace gloam {

HyperConnection::HyperConnection(const Scope& layer, const std::string& prefix, const Config& config,
                                 double norm_epsilon)
    : backend_(&layer.backend()),
      streams_(config.size("hc_mult")),
      iterations_(config.size("hc_sinkhorn_iters", 20)),
      epsilon_(config.number("hc_eps", 1e-6)),
      norm_epsilon_(norm_epsilon) {
  const int64_t outputs = (2 + streams_) * streams_;
  Parameter& weight =
      layer.parameter(prefix + "_fn", {outputs, streams_ * config.size("hidden_size")}, {Initial::kNormal, 0.02});
  map_ = &layer.projection(prefix + "_fn", weight, {});
  map_->close_to_adapters();
  offsets_ = &layer.parameter(prefix + "_base", {outputs}, {Initial::kConstant, 0});
  scales_ = &layer.parameter(prefix + "_scale", {3}, {Initial::kConstant, 1});
}

Tensor HyperConnection::around(const Tensor& stream, const Branch& branch) const {
  // The norm has no weight, so it scales the map's few outputs instead of its many inputs.
  const ops::Streams streams(*backend_, stream);
  const Tensor mapped =
      map_->apply(streams.flat(), at::kFloat).t().contiguous() * (streams.mean_square() + norm_epsilon_).rsqrt();
  const Shape sizes{streams_, streams_, streams_ * streams_};
  const Tensor scales =
      scales_->working.to_float32().repeat_interleave(index_tensor(sizes, stream.device()), 0, mapped.size(0));
  const Tensors logits =
      (mapped * scales.unsqueeze(1) + offsets_->working.to_float32().unsqueeze(1)).split_with_sizes(sizes);

  const Tensor reading = (logits[0].sigmoid() + epsilon_).t().unsqueeze(1);
  const Tensor mixing = logits[2].unflatten(0, {streams_, streams_}).softmax(1) + epsilon_;  // [from, to, rows]
  const Tensor writing =
      at::cat({ops::sinkhorn(*backend_, mixing, iterations_, epsilon_), 2 * logits[1].sigmoid().unsqueeze(0)});
  return streams.mix(branch(streams.mix({}, reading).squeeze(1)), writing.permute({2, 1, 0}));
}

// A GPU's kernel keeps the sums of each of an iteration's two normalisations. Its reference keeps the matrices too.
double HyperConnection::kept_bytes(const MicroBatchShape& micro_batch, int64_t hidden) const {
  const bool by_reference = micro_batch.gpu && micro_batch.type == at::kFloat;
  const int64_t matrices = 3 + (by_reference ? iterations_ : 0);
  return micro_batch.bytes_of((streams_ + 2) * hidden) +
         float_bytes(2 * streams_ * (iterations_ + matrices * streams_));
}

}  // namespace gloam
