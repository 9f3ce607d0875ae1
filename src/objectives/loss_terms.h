#pragma once

#include <cstdint>

namespace gloam {

// The terms of the loss that a backward pass differentiates, and what it measures on the way.
struct LossTerms {
  bool language = true;  // the objective's term. Without it the head does not run.
  double indexer_coefficient = 0;
  double mtp_coefficient = 0;
  int64_t mtp_steps = 0;  // how often the MTP block runs, each time for a token further ahead
  double balance_coefficient = 0;
  double router_z_coefficient = 0;
  double z_coefficient = 0;  // of the head's logits
  bool peak_logits = false;
  bool expert_loads = false;

  bool has_router_losses() const { return balance_coefficient > 0 || router_z_coefficient > 0; }
  // Whether a part of the model trains that the language loss says nothing about.
  bool has_own_measures() const { return indexer_coefficient > 0 || mtp_steps > 0; }
  // What a held-out set is measured by.
  LossTerms measured() const {
    return {.indexer_coefficient = indexer_coefficient, .mtp_coefficient = mtp_coefficient, .mtp_steps = mtp_steps};
  }
};

}  // namespace gloam
