// The lightning indexer of sparse attention, which picks the tokens that each query attends to.
#pragma once

#include "formats/config.h"
#include "model/micro_batch.h"
#include "model/projection.h"
#include "ops/top_k.h"

namespace gloam {

struct IndexerStyle {
  ops::Pairing pairing = ops::Pairing::kInterleaved;
  bool pooled = false;  // see model/layers/key_pools.h
};

// What a query chooses from, and how much.
struct Candidates {
  Candidates(const Config& config, IndexerStyle style)
      : pool_size(style.pooled ? config.size("index_kpool") : 1), slots(config.size("index_topk") / pool_size) {}

  int64_t pool_size;
  int64_t slots;  // for pools, which without pooling are single tokens
};

class KeyPools;

class Indexer {
 public:
  Indexer(const Scope& scope, const Config& config, IndexerStyle style);

  // Makes or replays `choices.selection`, from the resident rows of the layer's input and of its normalised query
  // latent. It stays undefined if no sample is long enough for a query to leave a key out. While the indexers train,
  // returns State::scoring, through which gradients reach this indexer and nothing before it.
  ops::IndexerInputs select(const Tensor& x, const Tensor& query_latent, const MicroBatch& micro_batch,
                            Choices& choices) const;

  // The float32 values of a token that the layers which teach it read, while it trains.
  int64_t kept_width() const { return query_->kept_input() > 0 ? (heads_ + 1) * width_ + query_->inner() : 0; }

  // Of one query with so many tokens before it.
  int64_t multiply_adds(int64_t tokens) const { return heads_ * width_ * tokens / candidates_.pool_size; }

 private:
  // For a pooled indexer, each key is followed by its gate.
  Tensor keys(const Tensor& own_x, const ops::Angles& own_angles, const TokenLayout& layout) const;
  // From those to a key for each pool. members: [pools, pool size], int64
  Tensor pool_keys(const Tensor& keys_and_gates, const Tensor& members) const;
  // The same in generation. It returns the keys of all pools, as KeyPools::kInCache has them.
  Tensor cache_pools(const Tensor& keys_and_gates, const CachedRuns& cache) const;

  // For this rank's own rows. With `replayed`, they measure its regret instead, and return nothing.
  Tensor select_tokens(const ops::IndexerInputs& inputs, const ops::Runs& runs, const Tensor& replayed,
                       double& regret) const;
  Tensor select_pools(const ops::IndexerInputs& inputs, const KeyPools& pools, const Tensor& replayed,
                      double& regret) const;

  const ops::Backend* backend_;
  int64_t heads_;
  int64_t width_;
  Candidates candidates_;
  ops::Pairing pairing_;
  const Projection* query_;
  const Projection* key_;
  const Parameter* key_gain_;
  const Parameter* key_bias_;
  const Projection* head_weights_;
  const Projection* pool_gate_ = nullptr;
  const Parameter* pool_bias_ = nullptr;
};

}  // namespace gloam
