// DeepSeek-V3's router: sigmoid scores, and a bias that steers the choice of experts but not their weights.
#pragma once

#include "formats/config.h"
#include "model/micro_batch.h"
#include "model/projection.h"

namespace gloam {

class Router {
 public:
  Router(const Scope& scope, const Config& config);

  int64_t experts() const { return experts_; }
  int64_t experts_per_token() const { return per_token_; }
  const Parameter& bias() const { return *bias_; }

  // Makes or replays `choices.experts`, and returns their float32 weights, [tokens, experts for each token].
  Tensor route(const Tensor& x, Choices& choices) const;

 private:
  // The groups on offer are those with the best two scores. With `taken`, its experts' groups are among them.
  Tensor offer_best_groups(const Tensor& scores, const Tensor& taken, Choices& choices) const;

  int64_t experts_;
  int64_t per_token_;
  int64_t groups_;
  int64_t groups_per_token_;
  bool normalise_;
  double scaling_;
  Projection* gate_;
  const Parameter* bias_;
};

}  // namespace gloam
