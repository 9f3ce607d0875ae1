#include "weights/serving.h"

#include <map>

#include "base/log.h"
#include "formats/config_defaults.h"
#include "formats/peft.h"

namespace gloam {
namespace {

bool is_any_of(const std::string& module, std::initializer_list<const char*> targets) {
  return std::ranges::any_of(targets, [&](const char* target) { return matches_target(module, target); });
}

// vLLM runs an indexer in each sparse layer of GLM-5.3-Flash, whatever its config says.
bool shares_in_vain(const Model& model) {
  const auto shares = [](const DecoderLayer& layer) { return layer.mixer().selector() == Selector::kEarlierLayer; };
  return model.file_config().text("model_type") == "glm5_next" && std::ranges::any_of(model.decoder().layers, shares);
}

// In the families that it runs with DeepSeek's code, it does so only for the published numbers of experts.
bool sglang_fuses_shared_expert(const Model& model) {
  const std::string type = model.file_config().text("model_type");
  const int64_t routed = routed_experts(model.config());
  return model.config().size("n_shared_experts", 1) == 1 &&
         (type == "glm4_moe" || type == "glm4_moe_lite" || type == "glm5_next" || routed == 256 || routed == 384);
}

// The servers find the dense layers by their number alone, except in glm5_next.
bool lists_dense_layers(const Json& config) {
  return config.at("model_type") != "glm5_next" && config.value("mlp_layer_types", Json()).is_array();
}

// Nothing if they are not listed, or if one follows a sparse layer.
std::optional<int64_t> leading_dense_layers(const Json& config) {
  if (!lists_dense_layers(config)) return std::nullopt;
  const Json& kinds = config["mlp_layer_types"];
  const auto is_dense = [](const Json& kind) { return kind == "dense"; };
  if (!std::ranges::is_partitioned(kinds, is_dense)) return std::nullopt;
  return std::ranges::count_if(kinds, is_dense);
}

void warn_about_factors(const Model& model) {
  std::map<std::string, std::set<std::string>> ignored;  // the modules, by server and reason
  for (const Projection& projection : model.registry().projections) {
    if (!projection.adapted()) continue;
    const std::string module = split(projection.name(), '.').back();
    if (const auto reason = why_vllm_ignores(projection)) ignored[concat("vLLM ", *reason)].insert(module);
    if (const auto reason = why_sglang_ignores(model, projection)) ignored[concat("SGLang ", *reason)].insert(module);
  }
  if (ignored.empty()) return;
  std::vector<std::string> objections;
  objections.reserve(ignored.size());
  for (const auto& [reason, modules] : ignored) objections.push_back(concat(reason, " (", join(modules), ")"));
  log::warning("servers would not apply all of this adapter: ", join(objections, "; "),
               ". Merge it with `gloam export` before serving, or train with the default --target-modules.");
}

}  // namespace

std::optional<std::string_view> why_vllm_ignores(const Projection& projection) {
  const std::string& module = projection.name();
  if (matches_target(module, "kv_b_proj")) return "may attend with a copy of the base's matrix";
  if (module.find(".forget_gate.") != std::string::npos) return "does not know PEFT's name for the forget gate";
  if (matches_target(module, "lm_head")) return "adapts the head only in some families, and only on request";
  return std::nullopt;
}

std::optional<std::string_view> why_sglang_ignores(const Model& model, const Projection& projection) {
  const std::string& module = projection.name();
  if (module.find(".shared_experts.") != std::string::npos && sglang_fuses_shared_expert(model)) {
    return "puts the shared expert among the routed ones";
  }
  const bool has_plain_query = model.config().has("kv_lora_rank") && !model.config().has("q_lora_rank");
  if (has_plain_query && is_any_of(module, {"q_proj", "kv_a_proj_with_mqa"})) {
    return "adapts the inputs of latent attention only where it has a query latent";
  }
  if (is_any_of(module, {"b_proj", "f_a_proj", "f_b_proj", "g_a_proj", "g_b_proj", "in_proj", "mamba.out_proj",
                         "in_proj_a", "in_proj_b", "shared_expert_gate", "input_linear", "output_linear"})) {
    return "has no LoRA for some modules";
  }
  return std::nullopt;
}

bool is_served(const Model& model, const Projection& projection) {
  return projection.in_all_linear() && !why_vllm_ignores(projection) && !why_sglang_ignores(model, projection);
}

void warn_about_serving(const Model& model, bool has_whole_modules) {
  warn_about_factors(model);
  if (has_whole_modules) {
    log::warning("servers take no whole modules from an adapter. Merge it with `gloam export` before serving.");
  }
  if (shares_in_vain(model)) log::warning("vLLM shares no selections in glm5_next, so it cannot serve this pattern.");
}

void require_servable(const Model& model) {
  require(!shares_in_vain(model), "the IndexShare pattern ", model.index_pattern(),
          " shares a selection, but vLLM runs an indexer in every sparse layer of glm5_next, and would compute another "
          "model. Export with an --index-pattern that has an F at each of those layers.");
}

void add_server_keys(Json& config) {
  const std::string type = config.at("model_type");
  Json& text = config.contains("text_config") ? config["text_config"] : config;
  if (!text.contains("kv_lora_rank")) return;
  Json keys{{"scoring_func", "sigmoid"}, {"topk_method", "noaux_tc"}, {"moe_layer_freq", 1}};
  if (type == "glm_moe_dsa") keys["indexer_rope_interleave"] = true;
  if (type == "glm5_next") keys.update({{"mhc", true}, {"mla_use_nope", true}});
  for (const auto& item : keys.items()) {
    if (text[item.key()].is_null()) text[item.key()] = item.value();
  }
  if (const std::optional<int64_t> count = leading_dense_layers(config)) text["first_k_dense_replace"] = *count;
}

void require_dense_layers_first(const Json& config) {
  require(!lists_dense_layers(config) || leading_dense_layers(config),
          "the config's mlp_layer_types has a dense layer after a sparse one, which vLLM and SGLang cannot express.");
}

}  // namespace gloam
