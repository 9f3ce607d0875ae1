#include "engine/sampling.h"

#include <ATen/CPUGeneratorImpl.h>

#include "base/error.h"
#include "base/random.h"

namespace gloam {

Sampler::Sampler(const Sampling& sampling)
    : temperature_(sampling.temperature),
      top_p_(sampling.top_p),
      generator_(at::detail::createCPUGenerator(derive(sampling.seed, "sampling"))) {}

int64_t Sampler::draw(const Tensor& logits) {
  require(logits.isfinite().all().item<bool>(),
          "the model's logits are not finite. Check its weights and its adapter.");
  if (temperature_ == 0) return logits.argmax().item<int64_t>();
  const auto [probabilities, ids] =
      ((logits - logits.max()) / temperature_).softmax(0).sort(/*stable=*/true, 0, /*descending=*/true);
  const Tensor nucleus = probabilities.masked_fill(probabilities.cumsum(0) - probabilities >= top_p_, 0);
  return ids[nucleus.multinomial(1, false, generator_).item<int64_t>()].item<int64_t>();
}

}  // namespace gloam
