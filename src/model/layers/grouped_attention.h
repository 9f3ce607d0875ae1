#pragma once

#include "formats/config.h"
#include "model/block.h"
#include "model/layers/norm.h"
#include "model/projection.h"

namespace gloam {

struct AttentionStyle {
  // Of queries and keys, over the channels of each head and before RoPE. All heads share their weights.
  struct HeadNorms {
    double epsilon;
    Gain gain = Gain::kWeight;
  };

  int64_t head_width;
  double scale;
  bool input_bias;
  bool output_bias;
  std::optional<HeadNorms> norms{};
  bool gated = false;  // each head's rows of q_proj are followed by those of a gate on its output

  // Llama's: the config's head_dim and attention_bias, and scores over the root of that width.
  static AttentionStyle of(const Config& config);
};

// Grouped-query attention (GQA). Tensor parallel keeps each key head on one rank, with its group of query heads.
class GroupedAttention final : public Block {
 public:
  GroupedAttention(const Scope& scope, const Config& config, const AttentionStyle& style);

  State forward(const State& input, const MicroBatch& micro_batch, Choices& choices) const override;
  std::string kind() const override { return "grouped-query attention"; }
  SoftmaxHeads softmax_heads() const override { return {heads_, own_heads_}; }
  void scale_logits(const Tensor& factors, double query_share) const override;
  Footprint footprint(const MicroBatchShape& micro_batch) const override;

 private:
  // [rows, hidden], summed over this rank's heads.
  Tensor attend(const Tensor& x, const Tensor& peaks, const MicroBatch& micro_batch, ops::Memo* memo) const;

  int64_t heads_;
  int64_t key_heads_;
  Range own_heads_;
  int64_t width_;
  double scale_;
  bool gated_;
  std::optional<RmsNorm> query_norm_;
  std::optional<RmsNorm> key_norm_;
  Projection* query_ = nullptr;
  const Projection* key_ = nullptr;
  const Projection* value_ = nullptr;
  const Projection* output_ = nullptr;
};

}  // namespace gloam
