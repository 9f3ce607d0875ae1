#include "model/layers/moe.h"

#include "device/download.h"

namespace gloam {
namespace {

// A token is copied for each of its experts. Taking a long micro-batch in parts bounds those copies, but ranks that
// exchange tokens would have to agree on the number of parts, and so take it whole.
constexpr int64_t kMostTokensAtOnce = 32768;

}  // namespace

Moe::Moe(const Scope& scope, const MlpShape& expert, std::unique_ptr<Router> router, const Shared& shared)
    : Block(scope),
      ranks_(&scope.mesh().expert),
      hidden_(expert.hidden),
      width_(expert.width),
      swiglu_limit_(expert.swiglu_limit),
      router_(std::move(router)),
      gates_(&scope.bank()),
      ups_(&scope.bank()),
      downs_(&scope.bank()) {
  const int64_t experts = router_->experts();
  require(experts >= ranks_->size(), "--expert-parallel ", ranks_->size(), " is more than the model's ", experts,
          " experts.");
  for (int64_t index = 0; index < experts; ++index) {
    const Scope own = scope.child("experts").as_expert(index, experts);
    const Projection& gate = own.projection("gate_proj", width_, hidden_);
    const Projection& up = own.projection("up_proj", width_, hidden_);
    const Projection& down = own.projection("down_proj", hidden_, width_);
    if (!own.held()) continue;
    gates_->add(gate);
    ups_->add(up);
    downs_->add(down);
  }
  if (shared) shared_ = shared();
}

State Moe::forward(const State& input, const MicroBatch& micro_batch, Choices& choices) const {
  const Tensor x = micro_batch.layout.resident_to_own(input.hidden);
  Routing routing = router_->route(x, choices);
  const SideResults losses = router_->losses(routing, micro_batch, choices);
  const Tensor weights = std::exchange(routing, {}).weights;
  const Tensor routed = micro_batch.layout.own_to_resident(
      mix(x, weights, choices, backend().uses_gpu_kernel(x) ? choices.memo.get() : nullptr));
  return {
      shared_ ? routed + shared_->forward(input, micro_batch, choices).hidden : routed, input.selection, {}, losses};
}

// Matmuls are sized on the host, so here a GPU is waited for, and nowhere else in a layer. A recomputation has the
// loads from the first time.
Tensor Moe::mix(const Tensor& x, const Tensor& weights, Choices& choices, ops::Memo* memo) const {
  const int64_t count = ranks_->alone() ? ceil_div(x.size(0), kMostTokensAtOnce) : 1;
  const auto in_parts = [count](const Tensor& rows) { return count > 1 ? rows.chunk(count) : Tensors{rows}; };
  const auto joined = [](const Tensors& parts) { return parts.size() == 1 ? parts.front() : at::cat(parts); };
  std::vector<ops::Dispatch> dispatches;
  Tensors borders;
  for (const Tensor& experts : in_parts(choices.experts)) {
    dispatches.emplace_back(backend(), experts);
    if (!choices.loads.defined()) borders.push_back(dispatches.back().borders(router_->experts()).unsqueeze(0));
  }
  const std::optional<Download> download =
      borders.empty() ? std::nullopt : std::make_optional<Download>(joined(borders));

  Tensors parts = in_parts(x);
  const Tensors weights_of_part = in_parts(weights);
  for (int64_t index = 0; index < std::ssize(parts); ++index) {
    const ops::Dispatch& dispatch = dispatches[index];
    Tensor rows = dispatch.spread(parts[index]);
    if (download && index == 0) choices.loads = download->wait().diff();
    const ExpertExchange exchange(backend(), *ranks_, choices.loads[index], x.device());
    Tensors halves = Bank::apply_together({gates_, ups_}, exchange.send(std::exchange(rows, {})), exchange.counts());
    // The routing weights go in before the down-projection, so the backward pass need not keep its output.
    const Tensor gated = ops::swiglu(backend(), halves[0], halves[1],
                                     exchange.send_weights(dispatch.by_slot(weights_of_part[index])), swiglu_limit_);
    halves.clear();
    parts[index] = answer(gated, dispatch, exchange, memo);
  }
  return joined(parts);
}

// The sums are small, and with them a recomputation needs neither the down-projection nor the way back.
Tensor Moe::answer(const Tensor& gated, const ops::Dispatch& dispatch, const ExpertExchange& exchange,
                   ops::Memo* memo) const {
  const auto sums = [&] {
    return ops::Memo::recall(
               memo,
               [&] { return Tensors{dispatch.collect(exchange.bring_back(downs_->apply(gated, exchange.counts())))}; })
        .front();
  };
  if (memo == nullptr || !memo->replaying()) return sums();
  return with_adjoint(
      downs_->apply(gated, exchange.counts(), ops::Result::kUnread), [&](const Tensor&) { return sums(); },
      [dispatch, exchange](const Tensor& gradient) { return exchange.send(dispatch.spread(gradient)); });
}

Footprint Moe::footprint(const MicroBatchShape& micro_batch) const {
  const int64_t slots = router_->experts_per_token();
  const int64_t inputs = gates_->kept_input() + downs_->kept_input();
  Footprint sum = shared_ ? shared_->footprint(micro_batch) : Footprint();
  sum.kept += micro_batch.bytes_of(slots * (2 * width_ + inputs)) + float_bytes(router_->experts());
  const int64_t parts = micro_batch.spreads_experts ? 1 : ceil_div(micro_batch.rows, kMostTokensAtOnce);
  sum.passing = micro_batch.bytes_of(slots * (2 * hidden_ + width_) / parts + (parts > 1 ? 2 * hidden_ : 0));
  sum.choices = 2 * float_bytes(slots);
  sum.routed = micro_batch.bytes_of(slots * hidden_);
  sum.arithmetic.experts = static_cast<double>(3 * slots * hidden_ * width_);
  if (micro_batch.gpu) sum.memo = {micro_batch.bytes_of(hidden_), {.experts = sum.arithmetic.experts / 3}};
  return sum;
}

}  // namespace gloam
