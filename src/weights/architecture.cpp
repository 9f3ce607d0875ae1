#include "weights/architecture.h"

#include "formats/checkpoint.h"
#include "formats/config_defaults.h"

namespace gloam {
namespace {

constexpr const char* kMapping = "auto_mapping";
constexpr const char* kRecord = "architecture";
constexpr const char* kLayers = "num_hidden_layers";

// Not the vocabulary or the context, which a model may have extended.
constexpr std::array kSizes = {kLayers,
                               "hidden_size",
                               "intermediate_size",
                               "num_attention_heads",
                               "num_key_value_heads",
                               "q_lora_rank",
                               "kv_lora_rank",
                               "qk_nope_head_dim",
                               "qk_rope_head_dim",
                               "v_head_dim",
                               "moe_intermediate_size",
                               "n_routed_experts",
                               "n_shared_experts",
                               "num_experts_per_tok"};

Json architecture_of(const Config& file_config) {
  const Config text = text_config(file_config);
  Json record{{"model_type", architecture_name(file_config.text("model_type", ""))}};
  for (const char* key : kSizes) {
    if (text.has(key)) record[key] = text.value(key);
  }
  if (record.contains("n_routed_experts")) record["n_routed_experts"] = routed_experts(text);
  return record;
}

// `source` says where `theirs` is from.
void compare(const Config& adapter, const Config& theirs, const Model& model, const std::string& source) {
  Json ours = architecture_of(model.file_config());
  // A model that is cut to its first layers, by --layers or by an export, is still the same one.
  if (theirs.value("layers_in_use") == model.layers() || theirs.value(kLayers) == model.layers()) ours.erase(kLayers);
  for (const auto& [key, value] : ours.items()) {
    adapter.check(!theirs.has(key) || theirs.value(key) == value,
                  "the adapter was made for a model of another architecture. ", key, " is ", excerpt(theirs.value(key)),
                  " in ", source, ", and ", excerpt(value), " in ", model.file_config().where(),
                  ". Give --model the base that it was trained on.");
  }
}

}  // namespace

void record_architecture(Json& adapter_config, const Model& model) {
  Json record = architecture_of(model.file_config());
  record["layers_in_use"] = model.layers();
  Json& mapping = adapter_config[kMapping];
  if (!mapping.is_object()) mapping = Json::object();
  mapping[kRecord] = record;
}

void require_architecture(const Config& adapter_config, const Model& model) {
  const Config mapping = adapter_config.has(kMapping) ? adapter_config.section(kMapping) : Config(Json::object(), "");
  if (mapping.has(kRecord)) return compare(adapter_config, mapping.section(kRecord), model, "its base");

  const fs::path file = fs::path(adapter_config.text("base_model_name_or_path", "")) / "config.json";
  std::error_code unreachable;
  if (file.is_absolute() && fs::is_regular_file(file, unreachable)) {
    Json theirs = architecture_of(Config::read(file));
    // It may have been trained on the first layers alone. Factors for any other layer are refused later.
    if (theirs[kLayers] > model.layers()) theirs.erase(kLayers);
    return compare(adapter_config, Config(theirs, file.string()), model, concat("its base, ", file.string()));
  }
  const Json& their_class = mapping.value("base_model_class");
  const Json& our_classes = model.file_config().value("architectures");
  const auto is_theirs = [&](const Json& name) { return name == their_class; };
  adapter_config.check(their_class.is_null() || our_classes.empty() || std::ranges::any_of(our_classes, is_theirs),
                       "the adapter was made for a model of another architecture, ", excerpt(their_class), ", and ",
                       model.file_config().where(), " has ", excerpt(our_classes),
                       ". Give --model the base that it was trained on.");
}

}  // namespace gloam
