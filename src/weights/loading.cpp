#include "weights/loading.h"

#include <unordered_set>

#include "base/log.h"

namespace gloam {

const Parameter* original_of(const Model& model, const std::string& name) {
  const Decoder& decoder = model.decoder();
  return name == "lm_head.weight" && decoder.head.is_tied() ? &decoder.embedding.table() : nullptr;
}

std::string followed_by(const Model& model, const Weights& weights, const std::string& name) {
  if (const Parameter* original = original_of(model, name)) return original->name;
  const Decoder& decoder = model.decoder();
  const bool is_head = name.ends_with(".shared_head.head.weight");
  if (!model.registry().carries(name) || !(is_head || name.ends_with(".embed_tokens.weight"))) return name;
  const std::string& original = is_head ? decoder.head.weight_name() : decoder.embedding.table().name;
  const Tensor ours = weights.view(name).values;
  const Tensor theirs = weights.view(original).values;
  const bool follows =
      ours.sizes() == theirs.sizes() && (decoder.mtp || (ours.dtype() == theirs.dtype() && ours.equal(theirs)));
  weights.release(name);
  weights.release(original);
  return follows ? original : name;
}

void check_weights(const Model& model, const Weights& weights) {
  std::unordered_set<std::string_view> declared;
  for (const Parameter& parameter : model.registry().parameters) {
    if (parameter.role == Role::kAdapter) continue;
    require(!parameter.in_mtp_block || weights.find(parameter.name) != nullptr, weights.where(),
            ": the config announces an MTP block, but ", parameter.name,
            " is missing. Leave out --mtp-loss-coef and --mtp-steps, or use a checkpoint that has the block.");
    require(parameter.role != Role::kIndexer || weights.find(parameter.name) != nullptr, weights.where(),
            ": the tensor ", parameter.name, " is missing, and layer ", parameter.unit - 1,
            " needs an indexer: it is an F in the pattern ", model.index_pattern(), ".");
    weights.check(parameter.name, parameter.shape);
    declared.insert(parameter.name);
  }
  std::vector<std::string> strangers;
  for (const TensorInfo& tensor : weights.list()) {
    if (const Parameter* original = original_of(model, tensor.name)) {
      weights.check(tensor.name, original->shape);
      require(weights.view(tensor.name).to_float32().equal(weights.view(original->name).to_float32()), weights.where(),
              ": tie_word_embeddings is true, but ", tensor.name, " differs from ", original->name,
              ". Set it to false in config.json, or remove that tensor.");
      weights.release(tensor.name);
    } else if (!declared.contains(tensor.name) && !model.registry().carries(tensor.name)) {
      strangers.push_back(tensor.name);
    }
  }
  require(strangers.empty(), weights.where(), ": the config has no place for ", list_some(strangers),
          ". Check that config.json belongs to these weights.");
}

void load(Parameter& parameter, const Weights& weights, const std::string& name) {
  weights.check(name, parameter.shape);
  if (!parameter.placement.held) return;
  Stored whole = weights.view(name);
  // Matmuls read codes in place, but a table is read by row.
  if (parameter.unit == 0 && !whole.is_plain()) whole = whole.to_float32();
  parameter.assign(whole);
  if (parameter.changes()) weights.release(name);
}

void stack_experts(Model& model) {
  Registry& registry = model.registry();
  int64_t lists = 0;
  for (const Bank& bank : registry.banks) lists += bank.stack(registry.stacks) ? 0 : 1;
  if (lists == 0) return;
  log::warning("some experts of one layer differ in their precision, in their adapters or in whether they train. ",
               "A GPU takes those layers' experts one by one, which is much slower.");
}

void load_base(Model& model, const Weights& weights, bool offloads) {
  for (Parameter& parameter : model.registry().parameters) {
    if (parameter.role == Role::kAdapter) continue;
    parameter.offloaded = offloads && parameter.shape.size() == 2 && !parameter.tied && !parameter.trainable;
    load(parameter, weights, parameter.name);
  }
}

}  // namespace gloam
