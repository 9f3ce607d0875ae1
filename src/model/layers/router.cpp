#include "model/layers/router.h"

#include "ops/top_k.h"

namespace gloam {

Tensor Router::mask_of(const Tensor& columns, int64_t width) {
  return at::zeros({columns.size(0), width}, columns.options().dtype(at::kBool)).scatter_(1, columns, true);
}

void Router::choose(const Offer& offer, bool on_gpu_kernels, Choices& choices) const {
  if (std::exchange(choices.has_gaps, false) || !choices.experts.defined()) {
    // Scores of bfloat16 activations do not settle ties as another device would anyway, so two sorts are spared.
    const Tensor best = on_gpu_kernels
                            ? std::get<1>(offer({}).topk(experts_per_token_, 1, /*largest=*/true, /*sorted=*/false))
                            : ops::top_k(offer({}), experts_per_token_);
    choices.experts = choices.experts.defined() ? at::where(choices.experts < 0, best, choices.experts) : best;
  } else if (choices.audit) {
    const Tensor taken = mask_of(choices.experts, experts_);
    const double regret = ops::regret(offer(taken), taken);  // the offer may add a regret of its own
    choices.regret = std::max(choices.regret, regret);
  }
}

}  // namespace gloam
