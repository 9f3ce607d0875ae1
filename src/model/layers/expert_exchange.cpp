#include "model/layers/expert_exchange.h"

#include "parallel/collectives.h"

namespace gloam {

ExpertExchange::ExpertExchange(const ops::Backend& backend, const Group& ranks, const Tensor& loads, at::Device device)
    : ranks_(&ranks) {
  const Counts experts_of_rank = even_counts(loads.size(0), ranks.size());
  const int64_t held = experts_of_rank[ranks.rank()];
  const Tensor incoming = ranks.all_to_all(loads, experts_of_rank, Counts(ranks.size(), held));  // by rank, then expert
  counts_ = to_vector(incoming.view({-1, held}).sum(0));
  if (ranks.alone()) return;
  for (const Tensor& part : loads.split_with_sizes(experts_of_rank)) outbound_.push_back(part.sum().item<int64_t>());
  inbound_ = to_vector(incoming.view({-1, held}).sum(1));
  by_expert_.emplace(backend, upload(at::repeat_interleave(incoming).remainder(held).unsqueeze(1), device));
}

Tensor ExpertExchange::send(const Tensor& rows) const {
  return by_expert_ ? by_expert_->spread(collectives::all_to_all(rows, *ranks_, outbound_, inbound_)) : rows;
}

Tensor ExpertExchange::send_weights(const Tensor& weights) const {
  return by_expert_ ? by_expert_->by_slot(collectives::all_to_all(weights, *ranks_, outbound_, inbound_)) : weights;
}

Tensor ExpertExchange::bring_back(const Tensor& answers) const {
  return by_expert_ ? collectives::all_to_all(by_expert_->collect(answers), *ranks_, inbound_, outbound_) : answers;
}

}  // namespace gloam
