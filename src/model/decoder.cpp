#include "model/decoder.h"

#include "ops/timed_scope.h"

namespace gloam {

Tensor Embedding::look_up(const MicroBatch& micro_batch, at::ScalarType type) const {
  const Range vocabulary = table_->placement.slice.ranges[0];
  if (scale_ == 1 && vocabulary.size() == table_->shape[0]) {
    return at::embedding(table_->working.values, micro_batch.ids).to(type);
  }
  const Tensor ids = micro_batch.ids - vocabulary.begin;
  const Tensor held_ids = ids.clamp(0, vocabulary.size() - 1);
  const Tensor rows = at::embedding(table_->working.values, held_ids).to(at::kFloat) * scale_;
  return micro_batch.layout.from_tensor_parallel(rows.masked_fill((ids != held_ids).unsqueeze(1), 0).to(type));
}

Tensor Embedding::forward(const MicroBatch& micro_batch, at::ScalarType type) const {
  const Tensor hidden = look_up(micro_batch, type);
  return streams_ ? hidden.unsqueeze(1).repeat({1, *streams_, 1}) : hidden;
}

DecoderLayer::DecoderLayer(const Scope& scope, LayerBlocks blocks, int64_t hidden, double norm_epsilon, Gain gain)
    : hidden_(hidden),
      blocks_(std::move(blocks)),
      mixer_norm_(scope.child("input_layernorm"), hidden, norm_epsilon, gain),
      mlp_norm_(scope.child("post_attention_layernorm"), hidden, norm_epsilon, gain) {}

State DecoderLayer::forward(const State& input, const MicroBatch& micro_batch, Choices& choices) const {
  State output;
  const Tensor mixed = blocks_.around_mixer->around(input.hidden, [&](const Tensor& x) {
    const ops::TimedScope timed("mixer");
    output = blocks_.mixer->forward({mixer_norm_(x), input.selection, input.scoring}, micro_batch, choices);
    return output.hidden;
  });
  if (blocks_.mixer->selector() != Selector::kOwnIndexer) output.scoring = input.scoring;
  output.hidden = blocks_.around_mlp->around(mixed, [&](const Tensor& x) {
    const ops::TimedScope timed(blocks_.mlp->router() != nullptr ? "experts" : "mlp");
    const State fed = blocks_.mlp->forward({mlp_norm_(x), {}}, micro_batch, choices);
    output.side.balance_loss = fed.side.balance_loss;
    output.side.router_z_loss = fed.side.router_z_loss;
    return fed.hidden;
  });
  return output;
}

Footprint DecoderLayer::footprint(const MicroBatchShape& micro_batch) const {
  Footprint mixer = blocks_.mixer->footprint(micro_batch);
  if (micro_batch.nested) {
    mixer.passing = (mixer.kept - mixer.nesting.kept + mixer.passing) * mixer.nesting.share;
    mixer.kept = mixer.nesting.kept;
  }
  const Footprint mlp = blocks_.mlp->footprint(micro_batch);
  const double streams =
      blocks_.around_mixer->kept_bytes(micro_batch, hidden_) + blocks_.around_mlp->kept_bytes(micro_batch, hidden_);
  return {.kept = mixer.kept + mlp.kept + streams,
          .kept_whole = mixer.kept_whole + mlp.kept_whole,
          .passing = std::max(mlp.passing, mixer.passing - mlp.kept),  // the MLP's come later, and go sooner
          .choices = mixer.choices + mlp.choices,
          .summed = mixer.summed + mlp.summed,
          .keys = mixer.keys,
          .routed = mlp.routed,
          .state = mixer.state,
          .arithmetic = mixer.arithmetic + mlp.arithmetic,
          .scratch = mixer.scratch,
          .memo = {mixer.memo.bytes + mlp.memo.bytes, mixer.memo.arithmetic + mlp.memo.arithmetic}};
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

ops::HeadLoss Head::loss(const Tensor& features, const MicroBatch& micro_batch, const Tensor& rows,
                         const ops::HeadTargets& targets) const {
  return projection_->loss(micro_batch.layout.to_tensor_parallel(features).index_select(0, rows), targets);
}

Tensor Head::logits(const Tensor& features, const MicroBatch& micro_batch, const Tensor& rows) const {
  return projection_->logits(micro_batch.layout.to_tensor_parallel(features).index_select(0, rows));
}

MtpBlock::MtpBlock(const Scope& scope, LayerBlocks blocks, int64_t hidden, double norm_epsilon)
    : embedding_norm_(scope.child("enorm"), hidden, norm_epsilon),
      feature_norm_(scope.child("hnorm"), hidden, norm_epsilon),
      join_(&scope.projection("eh_proj", hidden, 2 * hidden)),
      layer_(scope, std::move(blocks), hidden, norm_epsilon),
      final_norm_(scope.child("shared_head.norm"), hidden, norm_epsilon) {}

State MtpBlock::forward(const Tensor& features, const Tensor& next_embeddings, const Tensor& real_rows,
                        const MicroBatch& micro_batch, Choices& choices) const {
  const Tensor joined = join_->apply(at::cat({embedding_norm_(next_embeddings), feature_norm_(features)}, 1));
  State output = layer_.forward({joined * real_rows.unsqueeze(1), {}}, micro_batch, choices);
  output.hidden = final_norm_(output.hidden);
  return output;
}

Decoder assemble_decoder(const Scope& root, const Config& config, const DecoderRecipe& recipe) {
  config.expect("hidden_act", "silu");
  config.expect("attention_dropout", 0);
  const int64_t hidden = config.size("hidden_size");
  const int64_t vocabulary = config.size("vocab_size");
  const bool tied = config.flag("tie_word_embeddings", false);
  const Scope model = root.child(recipe.path);
  const Scope embedding = tied || root.with_mtp() ? model.tied() : model;
  Parameter& table = embedding.child("embed_tokens").matrix(vocabulary, hidden, Split::rows());

  std::vector<DecoderLayer> layers;
  for (int64_t index = 0; index < root.layers(); ++index) {
    const Scope layer = model.child(concat("layers.", index)).in_unit(index + 1);
    layers.emplace_back(layer, recipe.blocks(layer, index), hidden, recipe.norm_epsilon, recipe.gain);
    layer.carry("self_attn.rotary_emb");  // frequencies, which early checkpoints saved
  }
  // Layers that --layers leaves out, and after them the multi-token prediction blocks.
  const int64_t stored_layers = config.size("num_hidden_layers") + config.integer("num_nextn_predict_layers", 0, 0);
  for (int64_t index = root.layers(); index < stored_layers; ++index) model.carry(concat("layers.", index));

  const Scope last = root.in_unit(root.layers() + 1);
  const RmsNorm norm(last.child(recipe.path).child("norm"), hidden, recipe.norm_epsilon, recipe.gain);
  Projection& head = tied ? last.projection("lm_head", table, Split::rows())
                          : last.projection("lm_head", vocabulary, hidden, Split::rows());
  head.mark_as_head();

  std::optional<MtpBlock> mtp;
  if (root.with_mtp()) {
    config.check(recipe.mtp_blocks && config.integer("num_nextn_predict_layers", 0, 0) > 0,
                 "this model has no MTP block: num_nextn_predict_layers announces none that gloam can use.");
    const Scope block = last.child(concat(recipe.path, ".layers.", config.size("num_hidden_layers"))).in_mtp_block();
    mtp.emplace(block, recipe.mtp_blocks(block), hidden, recipe.norm_epsilon);
  }
  return {Rope(config, rotary_width(config, recipe.rope_width, recipe.rotary_share)),
          Embedding(table, recipe.embedding_scale, recipe.streams), std::move(layers),
          Head(norm, head, recipe.logit_scale), std::move(mtp)};
}

}  // namespace gloam
