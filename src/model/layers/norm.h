#pragma once

#include "model/scope.h"
#include "ops/rowwise.h"

namespace gloam {

// What a norm multiplies by.
enum class Gain : uint8_t { kWeight, kOnePlusWeight };

class RmsNorm {
 public:
  RmsNorm(const Scope& scope, int64_t width, double epsilon, Gain gain = Gain::kWeight)
      : backend_(&scope.backend()),
        weight_(&scope.parameter("weight", {width}, {Initial::kConstant, gain == Gain::kWeight ? 1.0 : 0.0})),
        epsilon_(epsilon),
        gain_(gain) {}

  Tensor operator()(const Tensor& x) const {
    const Stored& weight = weight_->working;
    return ops::rms_norm(*backend_, x, gain_ == Gain::kWeight ? weight.values : weight.to_float32() + 1, epsilon_);
  }

 private:
  const ops::Backend* backend_;
  const Parameter* weight_;
  double epsilon_;
  Gain gain_;
};

}  // namespace gloam
