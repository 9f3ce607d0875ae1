#pragma once

namespace gloam {

// What a training step minimises, and what it measures on the way.
struct Objective {
  bool language = true;
  double indexer_coefficient = 0;
  double mtp_coefficient = 0;  // the model must then have its MTP block
  bool peak_logits = false;
  bool expert_loads = false;
};

}  // namespace gloam
