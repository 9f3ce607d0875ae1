// DeepSeek-V3's router: sigmoid scores, and a bias that steers the choice of experts but not their weights.
#pragma once

#include "formats/config.h"
#include "model/layers/router.h"
#include "model/projection.h"

namespace gloam {

class SigmoidRouter final : public Router {
 public:
  SigmoidRouter(const Scope& scope, const Config& config);

  const Parameter* bias() const override { return bias_; }
  Routing route(const Tensor& x, Choices& choices) const override;

 private:
  // The groups on offer are those with the best two scores. With `taken`, its experts' groups are among them.
  Tensor offer_best_groups(const Tensor& scores, const Tensor& taken, Choices& choices) const;

  const ops::Backend* backend_;
  int64_t groups_;
  int64_t groups_per_token_;
  bool normalise_;
  double scaling_;
  Projection* gate_;
  const Parameter* bias_;
};

}  // namespace gloam
