// The frame that every family fills with its blocks: an embedding, pre-norm residual layers, and a head.
#pragma once

#include <functional>
#include <memory>

#include "formats/config.h"
#include "model/block.h"
#include "model/layers/connection.h"
#include "model/layers/norm.h"
#include "model/layers/rope.h"
#include "model/projection.h"

namespace gloam {

// Its vocabulary is split by tensor parallel.
class Embedding {
 public:
  Embedding(const Parameter& table, double scale, std::optional<int64_t> streams)
      : table_(&table), scale_(scale), streams_(streams) {}

  // [resident rows, hidden]
  Tensor look_up(const MicroBatch& micro_batch, at::ScalarType type) const;
  // The same as the residual stream, or a copy for each of several.
  Tensor forward(const MicroBatch& micro_batch, at::ScalarType type) const;

  int64_t streams() const { return streams_.value_or(1); }
  const Parameter& table() const { return *table_; }

 private:
  const Parameter* table_;
  double scale_;
  std::optional<int64_t> streams_;
};

struct LayerBlocks {
  std::unique_ptr<Block> mixer;
  std::unique_ptr<Block> mlp;
  std::unique_ptr<Connection> around_mixer = std::make_unique<Residual>();
  std::unique_ptr<Connection> around_mlp = std::make_unique<Residual>();
};

class DecoderLayer {
 public:
  DecoderLayer(const Scope& scope, LayerBlocks blocks, int64_t hidden, double norm_epsilon, Gain gain = Gain::kWeight);

  State forward(const State& input, const MicroBatch& micro_batch, Choices& choices) const;
  const Block& mixer() const { return *blocks_.mixer; }
  const Block& mlp() const { return *blocks_.mlp; }
  Footprint footprint(const MicroBatchShape& micro_batch) const;

 private:
  int64_t hidden_;
  LayerBlocks blocks_;
  RmsNorm mixer_norm_;
  RmsNorm mlp_norm_;
};

class Head {
 public:
  Head(RmsNorm norm, const Projection& projection, double scale)
      : norm_(norm), projection_(&projection), scale_(scale) {}

  // The last layer's output after the final norm.
  Tensor features(const Tensor& hidden) const;

  // rows: [targets], int64. Each target is read off one row, and every tensor-parallel rank has them all.
  ops::HeadLoss loss(const Tensor& features, const MicroBatch& micro_batch, const Tensor& rows,
                     const ops::HeadTargets& targets) const;

  // [rows, vocabulary], float32, on every tensor-parallel rank.
  Tensor logits(const Tensor& features, const MicroBatch& micro_batch, const Tensor& rows) const;

  const std::string& weight_name() const { return projection_->weight_name(); }
  bool is_tied() const { return projection_->is_tied(); }

 private:
  RmsNorm norm_;
  const Projection* projection_;
  double scale_;
};

// Multi-token prediction: one more layer, which turns a token's features and the next token's embedding into features
// from which the model's own head predicts the token after that. Given its own features, it looks one step further.
class MtpBlock {
 public:
  MtpBlock(const Scope& scope, LayerBlocks blocks, int64_t hidden, double norm_epsilon);

  // A sample's last rows have no such token. `real_rows`, [resident rows], is 0 there, which blanks the layer's input.
  State forward(const Tensor& features, const Tensor& next_embeddings, const Tensor& real_rows,
                const MicroBatch& micro_batch, Choices& choices) const;
  const DecoderLayer& layer() const { return layer_; }

 private:
  RmsNorm embedding_norm_;
  RmsNorm feature_norm_;
  const Projection* join_;
  DecoderLayer layer_;
  RmsNorm final_norm_;
};

struct Decoder {
  Rope rope;
  Embedding embedding;
  std::vector<DecoderLayer> layers;
  Head head;
  std::optional<MtpBlock> mtp;  // part of the head's unit
};

struct DecoderRecipe {
  int64_t rope_width;
  double norm_epsilon;
  std::function<LayerBlocks(const Scope& layer, int64_t index)> blocks;
  std::function<LayerBlocks(const Scope& layer)> mtp_blocks = nullptr;
  std::string path = "model";                     // of everything but the head
  std::optional<int64_t> streams = std::nullopt;  // of the residual, under hyper-connections
  double embedding_scale = 1;
  double logit_scale = 1;
  Gain gain = Gain::kWeight;
  // For a family in which only a share of `rope_width` turns: the default of its partial_rotary_factor.
  std::optional<double> rotary_share = std::nullopt;
};

// A layer's entry in one of the config's lists, which must be among `known`.
std::string layer_type(const Config& config, const std::string& key, int64_t layer,
                       const std::vector<std::string>& known);

Decoder assemble_decoder(const Scope& root, const Config& config, const DecoderRecipe& recipe);

}  // namespace gloam
