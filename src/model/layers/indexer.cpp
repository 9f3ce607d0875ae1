#include "model/layers/indexer.h"

#include "model/layers/key_pools.h"
#include "ops/timed_scope.h"

namespace gloam {
namespace {

constexpr double kKeyNormEpsilon = 1e-6;  // in every implementation, whatever the config's rms_norm_eps

}  // namespace

Indexer::Indexer(const Scope& scope, const Config& config, IndexerStyle style)
    : backend_(&scope.backend()),
      heads_(config.size("index_n_heads")),
      width_(config.size("index_head_dim")),
      candidates_(config, style),
      pairing_(style.pairing),
      query_(&scope.projection("wq_b", heads_ * width_, config.size("q_lora_rank"))),
      key_(&scope.projection("wk", width_, config.size("hidden_size"))),
      key_gain_(&scope.parameter("k_norm.weight", {width_}, {Initial::kConstant, 1})),
      key_bias_(&scope.parameter("k_norm.bias", {width_}, {Initial::kConstant, 0})),
      head_weights_(&scope.projection("weights_proj", heads_, config.size("hidden_size"))) {
  config.check(config.integer("qk_rope_head_dim", 0) <= width_, "qk_rope_head_dim is more than index_head_dim.");
  if (!style.pooled) return;
  config.check(config.size("index_topk") % candidates_.pool_size == 0, "index_kpool does not divide index_topk.");
  config.expect("index_kpool_always_select_tail", true);
  config.expect("index_kpool_compress", true);
  const std::string gate = "index_kpool_compress_gate";
  pool_gate_ =
      &scope.projection(gate, scope.parameter(gate, {width_, config.size("hidden_size")}, {Initial::kConstant, 0}), {});
  pool_bias_ = &scope.parameter("index_kpool_compress_ape", {candidates_.pool_size, width_}, {Initial::kConstant, 0});
}

Tensor Indexer::keys(const Tensor& own_x, const ops::Angles& own_angles, const TokenLayout& layout) const {
  const Tensor normalised = at::layer_norm(key_->apply(own_x, at::kFloat), {width_}, key_gain_->working.to_float32(),
                                           key_bias_->working.to_float32(), kKeyNormEpsilon);
  Tensor rows = ops::rope(*backend_, normalised.unsqueeze(1), own_angles, 0, pairing_).squeeze(1);
  if (pool_gate_ != nullptr) rows = at::cat({rows, pool_gate_->apply(own_x, at::kFloat)}, 1);
  return layout.own_to_rows(rows);
}

// A pool's key is a mean of its tokens' keys, weighted channel by channel by a softmax of their gates.
Tensor Indexer::pool_keys(const Tensor& keys_and_gates, const Tensor& members) const {
  const Tensors parts = keys_and_gates.index_select(0, members.flatten()).unflatten(0, members.sizes()).chunk(2, 2);
  return (parts[0] * (parts[1] + pool_bias_->working.to_float32()).softmax(1)).sum(1);
}

// A pool's key is computed once, when its last token comes. Until then its other tokens wait in the history.
Tensor Indexer::cache_pools(const Tensor& keys_and_gates, const CachedRuns& cache) const {
  const int64_t size = candidates_.pool_size;
  const Tensor all = at::cat({keys_and_gates, cache.exchange_history(this, keys_and_gates, size - 1)});
  std::vector<int64_t> members;
  std::vector<int64_t> table_rows;
  int64_t end_of_history = keys_and_gates.size(0);
  for (const ops::Run& run : cache.runs()) {
    end_of_history += size - 1;
    for (int64_t pool = run.position / size; pool < run.reach() / size; ++pool) {
      table_rows.push_back(run.first_key + pool);
      for (int64_t offset = pool * size - run.position; offset < (pool + 1) * size - run.position; ++offset) {
        members.push_back(offset + (offset < 0 ? end_of_history : run.rows.begin));
      }
    }
  }
  const Tensor pooled = pool_keys(all, index_tensor(members, all.device()).view({std::ssize(table_rows), size}));
  return cache.store_keys(this, index_tensor(table_rows, all.device()), pooled);
}

// All heads vote on every choice, so tensor parallel splits the queries here and not the heads. The scores are float32
// under any --dtype, since a coarser rounding would turn choices.
ops::IndexerInputs Indexer::select(const Tensor& x, const Tensor& query_latent, const MicroBatch& micro_batch,
                                   Choices& choices) const {
  const TokenLayout& layout = micro_batch.layout;
  const bool needed = !micro_batch.dense && layout.longest_sample() >= (candidates_.slots + 1) * candidates_.pool_size;
  const bool replayed = choices.selection.defined();
  const bool chooses = needed && (!replayed || choices.audit);
  const bool learns = micro_batch.indexer_loss_runs.has_value();
  if (!chooses && !learns && !micro_batch.cache) return {};

  const ops::TimedScope timed("indexer");
  const Range own = layout.own_rows();
  const Tensor own_x = layout.resident_to_own(x.detach());
  const ops::Angles angles{rows_of(micro_batch.angles.cosines, own), rows_of(micro_batch.angles.sines, own)};
  const CachedRuns* pool_cache = micro_batch.cache && pool_gate_ != nullptr ? &*micro_batch.cache : nullptr;
  const Tensor new_keys = keys(own_x, angles, layout);
  const Tensor all_keys =
      pool_cache != nullptr ? cache_pools(new_keys, *pool_cache) : micro_batch.all_keys(this, new_keys);
  if (!chooses && !learns) return {};  // the keys are cached for later tokens

  const Tensor queries = query_->apply(layout.resident_to_own(query_latent.detach()), at::kFloat);
  ops::IndexerInputs inputs{ops::rope(*backend_, queries.unflatten(1, {heads_, width_}), angles, 0, pairing_),
                            head_weights_->apply(own_x, at::kFloat) / std::sqrt(heads_ * width_), all_keys};
  const ops::Runs runs = runs_within(layout.runs(), own);
  std::optional<KeyPools> pools;
  if (pool_cache != nullptr) {
    pools.emplace(runs_within(pool_cache->runs(), own), candidates_.pool_size, all_keys.device(), KeyPools::kInCache);
  } else if (pool_gate_ != nullptr) {
    inputs.keys = pool_keys(all_keys, pools.emplace(runs, candidates_.pool_size, all_keys.device()).members());
  }
  if (chooses) {
    const at::NoGradGuard no_gradient;
    const Tensor given = replayed ? rows_of(choices.selection, own) : Tensor();
    const Tensor made = pools ? select_pools(inputs, *pools, given, choices.regret)
                              : select_tokens(inputs, runs, given, choices.regret);
    if (!replayed) choices.selection = layout.own_to_rows(made);
  }
  if (!learns) return {};
  if (pools) {
    inputs.keys = all_keys.new_zeros({all_keys.size(0), width_}).index_copy(0, pools->student_rows(), inputs.keys);
  }
  return inputs;
}

Tensor Indexer::select_tokens(const ops::IndexerInputs& inputs, const ops::Runs& runs, const Tensor& replayed,
                              double& regret) const {
  if (!replayed.defined()) return ops::select_keys(*backend_, inputs, runs, candidates_.slots);
  regret = std::max(regret, ops::selection_regret(inputs, {runs, replayed}));
  return {};
}

Tensor Indexer::select_pools(const ops::IndexerInputs& inputs, const KeyPools& pools, const Tensor& replayed,
                             double& regret) const {
  const ops::IndexerInputs pooled{inputs.queries.index_select(0, pools.query_rows()),
                                  inputs.weights.index_select(0, pools.query_rows()), inputs.keys};
  if (!replayed.defined()) return pools.to_tokens(select_tokens(pooled, pools.runs(), {}, regret));
  const Tensor replayed_pools = pools.to_pools(replayed);
  if (!pools.to_tokens(replayed_pools).equal(replayed)) regret = INFINITY;  // it is not whole pools and a tail
  return select_tokens(pooled, pools.runs(), replayed_pools, regret);
}

}  // namespace gloam
