// Multi-head latent attention (MLA), dense or sparse.
//
// A token's keys and values for all heads are linear in one latent c: k = W_k c and v = W_v c, where W_k and W_v are a
// head's rows of kv_b_proj. The *expanded* form computes them. The *absorbed* form attends over the latents themselves,
// since q . (W_k c) = (W_k' q) . c, and applies W_v to the result. Both get W_k and W_v from the same Projection.
#pragma once

#include <optional>

#include "model/block.h"
#include "model/layers/attention_plan.h"
#include "model/layers/indexer.h"
#include "model/layers/norm.h"

namespace gloam {

class LatentAttention final : public Block {
 public:
  LatentAttention(const Scope& scope, const Config& config, Selector selector, IndexerStyle indexer,
                  double norm_epsilon);

  State forward(const State& input, const MicroBatch& micro_batch, Choices& choices) const override;
  std::string kind() const override;
  Selector selector() const override { return selector_; }
  bool has_absorbed_form() const override { return true; }
  SoftmaxHeads softmax_heads() const override { return {heads_, tensor_->share(heads_)}; }
  void scale_logits(const Tensor& factors, double query_share) const override;
  Footprint footprint(const MicroBatchShape& micro_batch) const override;

 private:
  // What both forms start from, for some of the queries.
  struct Queries {
    Tensor latents;  // [queries, query latent]
    ops::Angles angles;
    ops::Visibility visibility;
    Tensor peaks;
    ops::Memo* memo;
    bool keeps_scores;
    Tensor dropout_seeds;
  };

  // [rows, hidden] for some of this rank's rows, summed over its heads.
  Tensor attend(const Tensor& latents, const Tensor& keys, Range rows, const State& output,
                const MicroBatch& micro_batch, ops::Memo* memo) const;

  // The position from which the absorbed form is used.
  int64_t crossover(const MicroBatch& micro_batch, const ops::Runs& runs, const Tensor& selection) const;
  int64_t crossover(AttentionForm form, int64_t selected) const;  // 0 selected means all
  // Of so many queries, the `early` ones see no more keys than they select.
  int64_t crossover_on_gpu(AttentionForm form, int64_t selected, int64_t early, int64_t queries) const;
  // The most that a token may have, as a mean over a rank's.
  int64_t kept_scores(const MicroBatchShape& micro_batch, int64_t early, int64_t slots) const;

  // keys: [keys, latent + rotary]. Each returns [queries, hidden], summed over this rank's heads.
  Tensor attend_expanded(const Queries& queries, const Tensor& keys) const;
  Tensor attend_absorbed(const Queries& queries, const Tensor& keys) const;

  // The queries' content and their RoPE parts. Each is [queries, heads, width].
  std::pair<Tensor, Tensor> query_parts(const Tensor& latents, const ops::Angles& angles) const;

  // The content as it meets the latents.
  Tensor absorb(const Tensor& content) const { return key_value_up_->absorb(content, {0, content_}); }

  // Sets the indexer's loss and recall in `output.side`.
  void add_indexer_loss(const Tensor& latents, const Tensor& keys, const MicroBatch& micro_batch, State& output) const;

  const Group* tensor_;
  DropoutTokens* dropout_tokens_;
  Selector selector_;
  int64_t heads_;
  int64_t latent_;
  int64_t content_;  // the channels of a head's query and key that do not turn
  int64_t rope_;
  int64_t value_;
  ops::Pairing pairing_;
  double scale_;
  const Projection* query_down_ = nullptr;  // without it, the query latent is the layer's input
  std::optional<RmsNorm> query_norm_;
  Projection* query_up_ = nullptr;
  const Projection* key_value_down_ = nullptr;
  RmsNorm latent_norm_;
  Projection* key_value_up_ = nullptr;
  const Projection* output_ = nullptr;
  std::optional<Candidates> candidates_;  // of its own indexer or an earlier layer's
  std::optional<Indexer> indexer_;
};

}  // namespace gloam
