#include "model/experts.h"

#include "ops/dispatch.h"
#include "parallel/collectives.h"

namespace gloam {
namespace {

// A token is copied for each of its experts. Taking a long pass in parts bounds those copies, but ranks that exchange
// tokens would have to agree on the number of parts, and so take it whole.
constexpr int64_t kMostTokensAtOnce = 32768;

}  // namespace

Experts::Experts(const Scope& scope, const Config& config, double swiglu_limit)
    : ranks_(&scope.mesh().expert),
      hidden_(config.size("hidden_size")),
      width_(config.size("moe_intermediate_size")),
      swiglu_limit_(swiglu_limit),
      router_(scope, config) {
  const int64_t experts = router_.experts();
  require(experts >= ranks_->size(), "--expert-parallel ", ranks_->size(), " is more than the model's ", experts,
          " experts.");
  for (int64_t index = 0; index < experts; ++index) {
    const Scope expert = scope.child("experts").as_expert(index, experts);
    const Projection& gate = expert.projection("gate_proj", width_, hidden_);
    const Projection& up = expert.projection("up_proj", width_, hidden_);
    const Projection& down = expert.projection("down_proj", hidden_, width_);
    if (!expert.held()) continue;
    gates_.push_back(&gate);
    ups_.push_back(&up);
    downs_.push_back(&down);
  }
  if (const int64_t shared = config.integer("n_shared_experts", 0, 1); shared > 0) {
    shared_.emplace(scope.child("shared_experts"), MlpShape{hidden_, shared * width_, swiglu_limit});
  } else {
    scope.carry("shared_experts");  // transformers saves them with no channels
  }
}

State Experts::forward(const State& input, const Pass& pass, Choices& choices) const {
  const Tensor x = pass.layout.resident_to_own(input.hidden);
  const Tensor weights = router_.route(x, choices);
  const bool whole = !ranks_->alone() || x.size(0) <= kMostTokensAtOnce;
  const Tensor routed =
      pass.layout.own_to_resident(whole ? mix(x, choices.experts, weights) : mix_in_parts(x, choices.experts, weights));
  return {shared_ ? routed + shared_->forward(input, pass, choices).hidden : routed, input.selection};
}

Tensor Experts::mix(const Tensor& x, const Tensor& experts, const Tensor& weights) const {
  const ops::Dispatch dispatch(experts);
  const Tensor loads = dispatch.loads(router_.experts());
  // Products are sized on the host, so here a GPU is waited for, and nowhere else in a layer.
  return dispatch.collect(run_on_ranks(dispatch.spread(x), dispatch.by_slot(weights), loads.cpu()));
}

Tensor Experts::mix_in_parts(const Tensor& x, const Tensor& experts, const Tensor& weights) const {
  const int64_t count = ceil_div(x.size(0), kMostTokensAtOnce);
  Tensors parts = x.chunk(count);
  const Tensors experts_of_part = experts.chunk(count);
  const Tensors weights_of_part = weights.chunk(count);
  for (size_t index = 0; index < parts.size(); ++index) {
    parts[index] = mix(parts[index], experts_of_part[index], weights_of_part[index]);
  }
  return at::cat(parts);
}

Tensor Experts::run_on_ranks(const Tensor& x, const Tensor& weights, const Tensor& loads) const {
  if (ranks_->alone()) return run_held_experts(x, weights, loads);
  const int64_t held = std::ssize(gates_);
  const Counts experts_of_rank = even_counts(router_.experts(), ranks_->size());
  const Tensor incoming =
      ranks_->all_to_all(loads, experts_of_rank, Counts(ranks_->size(), held));  // by rank, then expert
  Counts outbound;
  for (const Tensor& part : loads.split_with_sizes(experts_of_rank)) outbound.push_back(part.sum().item<int64_t>());
  const Counts inbound = to_vector(incoming.view({-1, held}).sum(1));

  const ops::Dispatch by_expert(
      at::repeat_interleave(incoming).remainder(held).unsqueeze(1).to(x.device(), at::kLong, /*non_blocking=*/true));
  const Tensor rows = collectives::all_to_all(x, *ranks_, outbound, inbound);
  const Tensor row_weights = collectives::all_to_all(weights, *ranks_, outbound, inbound);
  const Tensor answers =
      run_held_experts(by_expert.spread(rows), by_expert.by_slot(row_weights), incoming.view({-1, held}).sum(0));
  return collectives::all_to_all(by_expert.collect(answers), *ranks_, inbound, outbound);
}

// The routing weights go in before the down-projection, so the backward pass need not keep its output.
Tensor Experts::run_held_experts(const Tensor& x, const Tensor& weights, const Tensor& loads) const {
  const std::vector<int64_t> counts = to_vector(loads);
  const Tensor gate = Projection::apply_grouped(gates_, x, counts);
  const Tensor up = Projection::apply_grouped(ups_, x, counts);
  return Projection::apply_grouped(downs_, ops::swiglu(gate, up, weights, swiglu_limit_), counts);
}

Footprint Experts::footprint(const PassShape& pass) const {
  const int64_t slots = router_.experts_per_token();
  const int64_t inputs = gates_.empty() ? 0 : gates_.front()->kept_input() + downs_.front()->kept_input();
  Footprint sum = shared_ ? shared_->footprint(pass) : Footprint();
  sum.kept += pass.bytes_of(slots * (2 * width_ + inputs)) + float_bytes(router_.experts());
  const int64_t parts = pass.spreads_experts ? 1 : ceil_div(pass.rows, kMostTokensAtOnce);
  sum.passing = pass.bytes_of(slots * (2 * hidden_ + width_) / parts + (parts > 1 ? 2 * hidden_ : 0));
  sum.choices = 2 * float_bytes(slots);
  sum.routed = pass.bytes_of(slots * hidden_);
  sum.multiply_adds = static_cast<double>(3 * slots * hidden_ * width_);
  return sum;
}

}  // namespace gloam
