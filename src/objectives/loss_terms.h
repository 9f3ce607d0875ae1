#pragma once

namespace gloam {

// The terms of the loss that a backward pass differentiates, and what it measures on the way.
struct LossTerms {
  bool language = true;  // the objective's term. Without it the head does not run.
  double indexer_coefficient = 0;
  double mtp_coefficient = 0;  // the model must then have its MTP block
  bool peak_logits = false;
  bool expert_loads = false;
};

}  // namespace gloam
