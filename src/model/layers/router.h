// Chooses each token's experts in an MoE layer, and weighs them.
#pragma once

#include "model/micro_batch.h"
#include "model/parameter.h"

namespace gloam {

// All are float32.
struct Routing {
  Tensor logits;   // [tokens, experts]
  Tensor scores;   // the same, after the sigmoid or the softmax
  Tensor weights;  // [tokens, experts for each token]
};

class Router {
 public:
  Router(int64_t experts, int64_t experts_per_token) : experts_(experts), experts_per_token_(experts_per_token) {}
  Router(const Router&) = delete;
  Router& operator=(const Router&) = delete;
  virtual ~Router() = default;

  int64_t experts() const { return experts_; }
  int64_t experts_per_token() const { return experts_per_token_; }

  // What --router-bias-rate moves, if there is such a thing.
  virtual const Parameter* bias() const { return nullptr; }

  // Makes or replays `choices.experts`, and weighs them.
  virtual Routing route(const Tensor& x, Choices& choices) const = 0;

  // Those that the micro-batch asks for. All ranks that share it call this together.
  SideResults losses(const Routing& routing, const MicroBatch& micro_batch, Choices& choices) const;

 protected:
  // The scores that a top-k is taken of. `taken` is defined in an audit: [tokens, experts], true for the replayed ones.
  using Offer = std::function<Tensor(const Tensor& taken)>;
  void choose(const Offer& offer, bool on_gpu_kernels, Choices& choices) const;

  // [rows, width], true at `columns`.
  static Tensor mask_of(const Tensor& columns, int64_t width);

  static Tensor normalised(const Tensor& weights) { return weights / (weights.sum(1, /*keepdim=*/true) + 1e-20); }

 private:
  Tensor balance_loss(const Tensor& scores, const Tensor& favourites, const RoutedSamples& samples,
                      const TokenLayout& layout) const;

  int64_t experts_;
  int64_t experts_per_token_;
};

}  // namespace gloam
