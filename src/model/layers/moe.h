// A mixture of experts (MoE). Every rank routes its own tokens, sends them to the ranks that hold their experts, and
// gets the answers back. No token is dropped.
#pragma once

#include "model/bank.h"
#include "model/layers/expert_exchange.h"
#include "model/layers/mlp.h"
#include "model/layers/router.h"

namespace gloam {

class Moe final : public Block {
 public:
  // Declares what every token passes through as well. It is called once the routed experts have been declared.
  using Shared = std::function<std::unique_ptr<Block>()>;

  Moe(const Scope& scope, const MlpShape& expert, std::unique_ptr<Router> router, const Shared& shared = nullptr);

  State forward(const State& input, const MicroBatch& micro_batch, Choices& choices) const override;
  std::string kind() const override { return "a mixture of experts"; }
  const Router* router() const override { return router_.get(); }
  Footprint footprint(const MicroBatchShape& micro_batch) const override;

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
  std::unique_ptr<Router> router_;
  Bank* gates_;
  Bank* ups_;
  Bank* downs_;
  std::unique_ptr<Block> shared_;
};

}  // namespace gloam
