// What training minimises, as a function of the log-probabilities of one batch's labels. An objective knows nothing of
// models, packing or ranks.
#pragma once

#include "base/json.h"
#include "tensor/tensor.h"

namespace gloam {

class Objective {
 public:
  Objective() = default;
  Objective(const Objective&) = delete;
  Objective& operator=(const Objective&) = delete;
  virtual ~Objective() = default;

  // logprobs: [the batch's rows], float32, on the host. It is 0 in the rows that predict no label.
  virtual double loss(const Tensor& logprobs) const = 0;

  // The loss's gradient with respect to a row's log-probability is -scale * weight. This gives the float32 weights of
  // some `rows` of the batch, from their `logprobs`. All three are on the device. An undefined result stands for ones.
  virtual Tensor weights(const Tensor& logprobs, const Tensor& rows) const = 0;

  // A factor that all weights share is applied after the head's matmuls, and so costs no rounding there.
  virtual double scale() const { return 1; }

  // 0 if a row's weight depends on no other row. The weights are then computed inside the head's chunks, while the
  // logits exist. Otherwise the samples come in groups of so many, and a weight depends on its whole group. `weights`
  // is then given all rows of the batch, on the host, though only some groups may have their log-probabilities yet.
  virtual int64_t samples_per_group() const { return 0; }

  // Whether every label is a token that the model should predict, so that its accuracy means something.
  virtual bool imitates() const { return false; }

  // It divides the logits.
  virtual double temperature() const { return 1; }

  // Sees the log-probabilities of each backward pass that leads to an update, and returns metrics.
  virtual Json review(const Tensor& /*logprobs*/) { return Json::object(); }
};

}  // namespace gloam
