// The frame that every family fills with its blocks: an embedding, pre-norm residual layers, and a head.
#pragma once

#include <functional>
#include <memory>

#include "formats/config.h"
#include "model/block.h"
#include "model/norm.h"
#include "model/projection.h"
#include "model/rotary.h"

namespace gloam {

// Its vocabulary is split by tensor parallel.
class Embedding {
 public:
  explicit Embedding(const Parameter& table) : table_(&table) {}

  Tensor forward(const Pass& pass, at::ScalarType type) const;

 private:
  const Parameter* table_;
};

struct LayerBlocks {
  std::unique_ptr<Block> mixer;
  std::unique_ptr<Block> mlp;
};

class DecoderLayer {
 public:
  DecoderLayer(const Scope& scope, LayerBlocks blocks, int64_t hidden, double norm_epsilon);

  State forward(const State& input, const Pass& pass, Choices& choices) const;
  const Block& mixer() const { return *blocks_.mixer; }
  const Block& mlp() const { return *blocks_.mlp; }
  int64_t saved_width() const { return 4 * hidden_ + blocks_.mixer->saved_width() + blocks_.mlp->saved_width(); }

 private:
  int64_t hidden_;
  LayerBlocks blocks_;
  RmsNorm mixer_norm_;
  RmsNorm mlp_norm_;
};

// Tokens to predict. Each is read off one row, and every tensor-parallel rank has them all.
struct Targets {
  Tensor rows;  // [targets], int64
  Tensor ids;
};

class Head {
 public:
  Head(RmsNorm norm, const Projection& projection) : norm_(norm), projection_(&projection) {}

  ops::HeadLoss loss(const Tensor& hidden, const Pass& pass, const Targets& targets) const;

  // [rows, vocabulary], float32. For one rank.
  Tensor logits(const Tensor& hidden) const { return projection_->apply(norm_(hidden), at::kFloat); }

 private:
  RmsNorm norm_;
  const Projection* projection_;
};

struct Decoder {
  Rotary rotary;
  Embedding embedding;
  std::vector<DecoderLayer> layers;
  Head head;
};

struct DecoderRecipe {
  int64_t rotary_width;
  double norm_epsilon;
  std::function<LayerBlocks(const Scope& layer, int64_t index)> blocks;
};

Decoder assemble_decoder(const Scope& root, const Config& config, const DecoderRecipe& recipe);

}  // namespace gloam
