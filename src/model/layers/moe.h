// A mixture of experts. Every rank routes its own tokens, sends them to the ranks that hold their experts, and gets
// the answers back. No token is dropped.
#pragma once

#include <optional>

#include "model/bank.h"
#include "model/layers/expert_exchange.h"
#include "model/layers/mlp.h"
#include "model/layers/router.h"

namespace gloam {

class Experts final : public Block {
 public:
  Experts(const Scope& scope, const Config& config, double swiglu_limit);

  State forward(const State& input, const Pass& pass, Choices& choices) const override;
  std::string kind() const override { return "a mixture of experts"; }
  const Router* router() const override { return &router_; }
  Footprint footprint(const PassShape& pass) const override;

 private:
  // x: [tokens, hidden]. weights: [tokens, experts for each token]. Returns [tokens, hidden].
  Tensor mix(const Tensor& x, const Tensor& weights, Choices& choices, ops::Memo* memo) const;

  // From the experts' gated rows to the tokens' sums.
  Tensor answer(const Tensor& gated, const ops::Dispatch& dispatch, const ExpertExchange& exchange,
                ops::Memo* memo) const;

  const Group* ranks_;
  int64_t hidden_;
  int64_t width_;
  double swiglu_limit_;
  Router router_;
  Bank* gates_;
  Bank* ups_;
  Bank* downs_;
  std::optional<Mlp> shared_;
};

}  // namespace gloam
