#include "engine/sampling.h"

#include <ATen/CPUGeneratorImpl.h>

#include "base/random.h"

namespace gloam {

Continuation::Continuation(const Model& model, std::vector<int64_t> prompt, at::ScalarType type,
                           AttentionForm attention, Sampling sampling)
    : model_(&model),
      type_(type),
      attention_(attention),
      sampling_(sampling),
      generator_(at::detail::createCPUGenerator(derive(sampling.seed, "sampling"))),
      unread_(std::move(prompt)) {
  require(!unread_.empty(), "the prompt has no tokens.");
  const int64_t vocabulary = model.config().size("vocab_size");
  require(std::ranges::max(unread_) < vocabulary, "the tokenizer gave the id ", std::ranges::max(unread_),
          ", but the model's vocab_size is ", vocabulary, ". They do not belong together.");
}

int64_t Continuation::next_token() {
  const at::NoGradGuard no_gradient;
  unread_ = {sample(run(unread_))};
  return unread_.front();
}

// The logits that follow the last of `ids`.
Tensor Continuation::run(const std::vector<int64_t>& ids) {
  const Range positions{cached_, cached_ + std::ssize(ids)};
  cached_ = positions.end;
  Pass pass = model_->make_pass(TokenLayout(positions, model_->mesh()), ids, attention_);
  pass.cache = &cache_;
  const Decoder& decoder = model_->decoder();
  State state{decoder.embedding.forward(pass, type_), {}};
  for (const DecoderLayer& layer : decoder.layers) {
    Choices choices;
    state = layer.forward(state, pass, choices);
  }
  return decoder.head.logits(state.hidden.narrow(0, -1, 1)).squeeze(0).cpu();
}

int64_t Continuation::sample(const Tensor& logits) {
  require(logits.isfinite().all().item<bool>(),
          "the model's logits are not finite. Check its weights and its adapter.");
  if (sampling_.temperature == 0) return logits.argmax().item<int64_t>();
  const auto [probabilities, ids] =
      ((logits - logits.max()) / sampling_.temperature).softmax(0).sort(/*stable=*/true, 0, /*descending=*/true);
  const Tensor nucleus = probabilities.masked_fill(probabilities.cumsum(0) - probabilities >= sampling_.top_p, 0);
  return ids[nucleus.multinomial(1, false, generator_).item<int64_t>()].item<int64_t>();
}

}  // namespace gloam
