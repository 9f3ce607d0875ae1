// Engine::generate. Every data-parallel and context-parallel rank decodes the same sequence, in its own KV cache.
#include "engine/engine.h"

namespace gloam {

std::vector<int64_t> Engine::generate(std::vector<int64_t> prompt, const Sampling& sampling,
                                      const TokenListener& on_token) {
  require(!prompt.empty(), "the prompt has no tokens.");
  const int64_t vocabulary = model().config().size("vocab_size");
  require(std::ranges::max(prompt) < vocabulary, "the tokenizer gave the id ", std::ranges::max(prompt),
          ", but the model's vocab_size is ", vocabulary, ". They do not belong together.");
  require(std::ranges::min(prompt) >= 0, "the prompt has the negative id ", std::ranges::min(prompt), ".");
  Sampler sampler(sampling);
  KvCache cache;
  Range positions;
  std::vector<int64_t> answer;
  for (std::vector<int64_t> unread = std::move(prompt); std::ssize(answer) < sampling.max_new_tokens;
       unread = {answer.back()}) {
    positions = {positions.end, positions.end + std::ssize(unread)};
    const int64_t id = sampler.draw(next_logits(unread, positions, cache));
    if (std::ranges::count(sampling.stop_ids, id) > 0) break;
    answer.push_back(id);
    if (on_token) on_token(answer);
  }
  return answer;
}

// [vocabulary], on every rank's host: the logits that follow the last of `ids`.
Tensor Engine::next_logits(const std::vector<int64_t>& ids, Range positions, KvCache& cache) {
  const Tensor logits = at::zeros({model().config().size("vocab_size")});
  const auto pack_one = [&](int64_t /*index*/) {
    LabelledMicroBatch packed{model().make_micro_batch(TokenLayout(positions, mesh_), ids, execution().attention)};
    packed.inputs.cache = &cache;
    return packed;
  };
  const auto head = [&](const LabelledMicroBatch& packed, const Tensor& features, int64_t /*variant*/) {
    const Tensor own = model().decoder().head.last_logits(features, packed.inputs);
    if (mesh_.slice_replicas.rank() == 0) rows_of(logits, mesh_.tensor.share(logits.size(0))).copy_(own);
    return Tensor();
  };
  executor_.run({.micro_batches = 1, .pack = pack_one, .head = head, .decodes = true});
  return mesh_.all.all_reduce(logits);
}

}  // namespace gloam
