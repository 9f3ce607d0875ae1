#include "weights/base_model.h"

#include "formats/tensor_names.h"
#include "weights/whole_modules.h"

namespace gloam {
namespace {

constexpr const char* kHeadWeight = "lm_head.weight";

Tensor values_of(const MappedTensor& tensor) { return tensor.view().to(at::kFloat); }

// A trainer that adds tokens resizes the embedding and the head, and PEFT then saves both.
Config with_vocabulary_of(const MappedTensors& tables, const Config& config, const std::string& where) {
  const Config text = text_config(config);
  const int64_t rows = tables.begin()->second.info().shape.empty() ? 0 : tables.begin()->second.info().shape[0];
  for (const auto& [name, table] : tables) {
    const TensorInfo& info = table.info();
    require(info.shape == Shape{rows, text.size("hidden_size")}, where, ": ", info.name, " has shape ",
            at::IntArrayRef(info.shape), ", but the embedding and the head must have the same number of rows, each of ",
            text.size("hidden_size"), " values. Check that the adapter was made for this model.");
  }
  if (rows == text.size("vocab_size")) return config;
  require(tables.size() == 2 || text.flag("tie_word_embeddings", false), where, ": ",
          tables.begin()->second.info().name, " has ", rows, " tokens and the model ", text.size("vocab_size"),
          ", but the adapter does not hold both the embedding and the head. Save it with save_embedding_layers=True.");
  Json values = config.values();
  (config.has("text_config") ? values["text_config"] : values)["vocab_size"] = rows;
  return {values, config.where()};
}

// The head then starts as the embedding.
void untie(MappedTensors& tensors, const Decoder& decoder) {
  for (const char* suffix : {"", kScaleSuffix}) {
    const auto table = tensors.find(decoder.embedding.table().name + suffix);
    const std::string head = decoder.head.weight_name() + suffix;
    if (table != tensors.end()) tensors.emplace(head, aliased(table->second, head));
  }
}

// Also in place of the checkpoint's own copies of that tensor: a tied head, or the MTP block's embedding and head.
void replace_table(MappedTensors& tensors, const std::string& name, const MappedTensor& table, bool tied) {
  const std::string_view old_bytes = tensors.at(name).bytes();
  const bool is_head = tied || name == kHeadWeight;
  const bool is_embedding = name != kHeadWeight;
  std::vector<std::string> places;
  for (const auto& [other, tensor] : tensors) {
    const bool may_be_copy = (is_head && (other == kHeadWeight || other.ends_with(".shared_head.head.weight"))) ||
                             (is_embedding && other.ends_with(".embed_tokens.weight"));
    if (other == name || (may_be_copy && tensor.bytes() == old_bytes)) places.push_back(other);
  }
  for (const std::string& place : places) {
    tensors.insert_or_assign(place, aliased(table, place));
    tensors.erase(place + kScaleSuffix);
  }
}

// PEFT loads an adapter's copies of the embedding and the head over the model's. One that trains is put in place with
// the other whole modules, and needs only a base of its shape.
void take_tables(MappedTensors& tensors, const fs::path& adapter, const Decoder& decoder) {
  const LoraConfig config = LoraConfig::read(adapter);
  const MappedTensors tables = read_tables(adapter);
  const bool tied = decoder.head.is_tied();
  if (tied && tables.size() == 2) {
    const MappedTensor& head = tables.begin()->second;
    const MappedTensor& embedding = tables.rbegin()->second;
    require(values_of(head).equal(values_of(embedding)), adapter.string(), ": the model's head is tied, but ",
            head.info().name, " differs from ", embedding.info().name, ".");
  }
  for (const auto& [own_name, table] : tables) {
    const std::string& name = own_name == kHeadWeight ? decoder.head.weight_name() : own_name;
    const auto base = tensors.find(name);
    const std::string module = name.substr(0, name.rfind('.'));
    require(!tensors.contains(module + ".weight_scale") && !tensors.contains(module + ".scales"), adapter.string(),
            " replaces ", name,
            ", which is quantised in its base. Widen the base with `gloam export --save-dtype bfloat16`.");
    if (base == tensors.end()) continue;  // which is refused, with all else that is missing or has no place
    const bool fits = base->second.info().shape == table.info().shape;
    if (fits && (config.saves_whole(name) || values_of(base->second).equal(values_of(table)))) continue;
    replace_table(tensors, name, table, tied);
  }
}

}  // namespace

Config model_config(const Folders& folders) {
  Config config = read_model_config(folders.model);
  if (!folders.adapter) return config;
  config = config_under(LoraConfig::read(*folders.adapter), config);
  const MappedTensors tables = read_tables(*folders.adapter);
  return tables.empty() ? config : with_vocabulary_of(tables, config, folders.adapter->string());
}

Weights model_weights(const Folders& folders, const Model& model) {
  const Config config = read_model_config(folders.model);
  const SchemeHints hints = read_scheme_hints(config);
  MappedTensors tensors =
      with_published_names(read_tensor_files(folders.model, "model", in_first_layers(folders.fetched_layers)), config);
  const Decoder& decoder = model.decoder();
  if (text_config(config).flag("tie_word_embeddings", false) && !decoder.head.is_tied()) untie(tensors, decoder);
  if (folders.adapter) take_tables(tensors, *folders.adapter, decoder);
  return {std::move(tensors), folders.model.string(), hints};
}

}  // namespace gloam
