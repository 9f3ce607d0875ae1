#include "model/layers/softmax_router.h"

#include "formats/config_defaults.h"
#include "ops/scatter.h"

namespace gloam {

SoftmaxRouter::SoftmaxRouter(const Scope& scope, const std::string& name, const Config& config, bool normalise)
    : Router(routed_experts(config), config.size("num_experts_per_tok")),
      backend_(&scope.backend()),
      normalise_(normalise),
      gate_(&scope.projection(name, experts(), config.size("hidden_size"))) {
  gate_->close_to_adapters();
  config.expect("output_router_logits", false);  // which would add a balancing loss
  config.check(experts_per_token() <= experts(), "num_experts_per_tok ", experts_per_token(), " is more than the ",
               counted(experts(), "expert"), ".");
}

Routing SoftmaxRouter::route(const Tensor& x, Choices& choices) const {
  const Tensor logits = gate_->apply(x, at::kFloat);
  const Tensor probabilities = logits.softmax(1);
  choose([&](const Tensor& /*taken*/) { return probabilities.detach(); }, backend_->uses_gpu_kernel(x), choices);
  const Tensor weights = ops::gather_distinct(probabilities, choices.experts);
  return {logits, probabilities, normalise_ ? normalised(weights) : weights};
}

}  // namespace gloam
