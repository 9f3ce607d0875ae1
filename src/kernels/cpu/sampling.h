// Choosing a token from its logits.
#pragma once

#include <cstdint>
#include <span>

namespace gloam::kernels {

// They apply in this order, as in transformers and the servers. Ties go to the lower id.
struct SamplingRule {
  double temperature = 0;  // 0 takes the likeliest token
  int64_t top_k = 0;       // 0 for no limit
  double top_p = 1;
};

struct SampledToken {
  int64_t id;
  // Over the whole vocabulary, at the rule's temperature, or at 1 if that is 0. It is not finite if the logits are not.
  float logprob;
};

SampledToken sample_token(std::span<const float> logits, const SamplingRule& rule, uint64_t seed);

}  // namespace gloam::kernels
