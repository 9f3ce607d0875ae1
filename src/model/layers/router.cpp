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

// DeepSeek-V3's, for each sample: the sum over experts of their share of its choices times their mean share of its
// scores, scaled to be 1 at even loads. Here it is the sum over the rows, so a sample weighs as much as its length.
Tensor Router::balance_loss(const Tensor& scores, const Tensor& favourites, const RoutedSamples& samples,
                            const TokenLayout& layout) const {
  const int64_t slots = samples.lengths.size(0);
  const Tensor places = (samples.of_row.unsqueeze(1) * experts_ + favourites).flatten();
  const Tensor own = at::zeros({slots * experts_}, places.options()).scatter_add_(0, places, at::ones_like(places));
  const Tensor shares = layout.sum_over_ranks(own).view({slots, experts_}) / samples.lengths.unsqueeze(1);
  shares[slots - 1].zero_();
  const double even = static_cast<double>(experts_per_token_) / static_cast<double>(experts_);
  return (normalised(scores) * shares.index_select(0, samples.of_row)).sum() / even;
}

SideResults Router::losses(const Routing& routing, const MicroBatch& micro_batch, Choices& choices) const {
  if (!micro_batch.routed_samples) return {};
  const RoutedSamples& samples = *micro_batch.routed_samples;
  if (samples.balances && !choices.favourites.defined()) {
    choices.favourites = ops::top_k(routing.scores.detach(), experts_per_token_);
  } else if (samples.balances && choices.audit) {
    choices.regret =
        std::max(choices.regret, ops::regret(routing.scores.detach(), mask_of(choices.favourites, experts_)));
  }
  if (!micro_batch.wants_side_losses()) return {};
  const Tensor takes_part = samples.of_row < samples.lengths.size(0) - 1;
  return {.balance_loss = samples.balances
                              ? balance_loss(routing.scores, choices.favourites, samples, micro_batch.layout)
                              : Tensor(),
          .router_z_loss = (routing.logits.logsumexp(1).square() * takes_part).sum()};
}

}  // namespace gloam
