// What training minimises, as a function of the log-probabilities of one batch's labels. An objective knows nothing of
// models, packing or ranks.
#pragma once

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

  // Whether a row's weight depends on no other row. The weights are then computed inside the head's chunks, while the
  // logits exist. If not, the batch first runs forward once more, and `weights` is given all of its rows.
  virtual bool is_per_token() const { return true; }

  // It divides the logits.
  virtual double temperature() const { return 1; }
};

}  // namespace gloam
