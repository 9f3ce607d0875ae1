#include "optim/router_balance.h"

#include "model/layers/router.h"

namespace gloam {

void balance_routers(const Model& model, const Tensor& loads, double rate) {
  const Tensor signs = (loads.sum(1, /*keepdim=*/true) - loads * loads.size(1)).sign().to(at::kFloat);  // exact
  for (int64_t layer = 0; layer < model.layers_in_use(); ++layer) {
    const Router* router = model.layer(layer).mlp().router();
    if (router == nullptr || router->bias() == nullptr || !router->bias()->balanced ||
        !router->bias()->placement.held) {
      continue;
    }
    // Every replica makes the same change to all that it holds, so nothing is exchanged.
    const Parameter& bias = *router->bias();
    const bool sharded = bias.placement.sharding == Sharding::kWeights;
    const Tensor& values = sharded ? bias.shard : bias.working.values;
    const Box held = sharded ? bias.placement.shard() : bias.placement.slice;
    values.add_(held.cut(signs[layer]).values.to(values.device()), rate);
  }
}

}  // namespace gloam
