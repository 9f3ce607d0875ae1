#pragma once

#include "device/gpu.h"
#include "objectives/objective.h"

namespace gloam {

// A loss that the caller has differentiated itself, as Python does. What `loss` returns has that gradient, and not the
// caller's value.
class GivenGradient final : public Objective {
 public:
  // gradient: [the batch's rows], float32, on the host: that of the loss with respect to each log-probability
  GivenGradient(const Tensor& gradient, double temperature)
      : gradient_(gradient), weights_(upload(-gradient, compute_device())), temperature_(temperature) {}

  double loss(const Tensor& logprobs) const override { return (logprobs * gradient_).sum(at::kDouble).item<double>(); }
  Tensor weights(const Tensor& /*logprobs*/, const Tensor& rows) const override {
    return weights_.index_select(0, rows);
  }
  double temperature() const override { return temperature_; }

 private:
  Tensor gradient_;
  Tensor weights_;
  double temperature_;
};

}  // namespace gloam
