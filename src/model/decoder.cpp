#include "model/decoder.h"

namespace gloam {

Tensor Embedding::forward(const Pass& pass, at::ScalarType type) const {
  const Range vocabulary = table_->placement.slice.ranges[0];
  const Tensor ids = pass.ids - vocabulary.begin;
  const Tensor held_ids = ids.clamp(0, vocabulary.size() - 1);
  const Tensor rows = at::embedding(table_->working.values, held_ids).to(at::kFloat) * scale_;
  const Tensor hidden = pass.layout.leave(rows.masked_fill((ids != held_ids).unsqueeze(1), 0).to(type));
  return streams_ ? hidden.unsqueeze(1).repeat({1, *streams_, 1}) : hidden;
}

DecoderLayer::DecoderLayer(const Scope& scope, LayerBlocks blocks, int64_t hidden, double norm_epsilon)
    : hidden_(hidden),
      blocks_(std::move(blocks)),
      mixer_norm_(scope.child("input_layernorm"), hidden, norm_epsilon),
      mlp_norm_(scope.child("post_attention_layernorm"), hidden, norm_epsilon) {}

State DecoderLayer::forward(const State& input, const Pass& pass, Choices& choices) const {
  Tensor selection;
  const Tensor mixed = blocks_.around_mixer->around(input.hidden, [&](const Tensor& x) {
    const State result = blocks_.mixer->forward({mixer_norm_(x), input.selection}, pass, choices);
    selection = result.selection;
    return result.hidden;
  });
  const auto mlp = [&](const Tensor& x) { return blocks_.mlp->forward({mlp_norm_(x), {}}, pass, choices).hidden; };
  return {blocks_.around_mlp->around(mixed, mlp), selection};
}

int64_t DecoderLayer::saved_width() const {
  return (blocks_.around_mixer->saved_streams() + blocks_.around_mlp->saved_streams()) * hidden_ +
         blocks_.mixer->saved_width() + blocks_.mlp->saved_width();
}

// Several streams end in their mean. The logits are linear in the result, so their scale goes in here.
Tensor Head::features(const Tensor& hidden) const {
  const Tensor normalised = norm_(hidden.dim() == 3 ? hidden.mean(1) : hidden);
  return scale_ == 1 ? normalised : normalised * scale_;
}

std::string layer_type(const Config& config, const std::string& key, int64_t layer,
                       const std::vector<std::string>& known) {
  const std::vector<std::string> types = config.texts(key);
  config.check(layer < std::ssize(types), key, " has no entry for layer ", layer, ".");
  config.check(std::ranges::count(known, types[layer]) > 0, key, " has ", types[layer], " for layer ", layer,
               ", and gloam implements ", join(known), ".");
  return types[layer];
}

ops::HeadLoss Head::loss(const Tensor& hidden, const Pass& pass, const Targets& targets) const {
  return projection_->loss(pass.layout.enter(features(hidden)).index_select(0, targets.rows), targets.ids);
}

Decoder assemble_decoder(const Scope& root, const Config& config, const DecoderRecipe& recipe) {
  config.expect("hidden_act", "silu");
  config.expect("attention_dropout", 0);
  const int64_t hidden = config.size("hidden_size");
  const int64_t vocabulary = config.size("vocab_size");
  const bool tied = config.flag("tie_word_embeddings", false);
  const Scope model = root.child(recipe.path);
  Parameter& table = (tied ? model.tied() : model).child("embed_tokens").matrix(vocabulary, hidden, Split::rows());

  std::vector<DecoderLayer> layers;
  for (int64_t index = 0; index < root.layers(); ++index) {
    const Scope layer = model.child(concat("layers.", index)).in_unit(index + 1);
    layers.emplace_back(layer, recipe.blocks(layer, index), hidden, recipe.norm_epsilon);
    layer.carry("self_attn.rotary_emb");  // frequencies, which early checkpoints saved
  }
  // Layers that --layers leaves out, and after them the multi-token prediction blocks.
  const int64_t stored_layers = config.size("num_hidden_layers") + config.integer("num_nextn_predict_layers", 0, 0);
  for (int64_t index = root.layers(); index < stored_layers; ++index) model.carry(concat("layers.", index));

  const Scope last = root.in_unit(root.layers() + 1);
  const RmsNorm norm(last.child(recipe.path).child("norm"), hidden, recipe.norm_epsilon);
  Projection& head = tied ? last.projection("lm_head", table, Split::rows())
                          : last.projection("lm_head", vocabulary, hidden, Split::rows());
  head.mark_as_head();
  return {Rotary(config, recipe.rotary_width), Embedding(table, recipe.embedding_scale, recipe.streams),
          std::move(layers), Head(norm, head, recipe.logit_scale)};
}

}  // namespace gloam
