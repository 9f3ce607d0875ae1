#pragma once

#include "model/scope.h"
#include "ops/rowwise.h"

namespace gloam {

class RmsNorm {
 public:
  RmsNorm(const Scope& scope, int64_t width, double epsilon)
      : backend_(&scope.backend()),
        weight_(&scope.parameter("weight", {width}, {Initial::kConstant, 1})),
        epsilon_(epsilon) {}

  Tensor operator()(const Tensor& x) const { return ops::rms_norm(*backend_, x, weight_->working.values, epsilon_); }

 private:
  const ops::Backend* backend_;
  const Parameter* weight_;
  double epsilon_;
};

}  // namespace gloam
