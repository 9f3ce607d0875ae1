#include "formats/fp8_form.h"

#include <set>

#include "formats/quantization_config.h"

namespace gloam {
namespace {

using Words = std::initializer_list<std::string_view>;

bool is_among(std::string_view word, Words words) { return std::ranges::find(words, word) != words.end(); }
bool contains(std::string_view text, std::string_view part) { return text.find(part) != std::string_view::npos; }
bool is_fp8(const TensorInfo& tensor) { return tensor.type == at::kFloat8_e4m3fn; }

// A tensor's module, or its own name if it is not a module's weight.
struct Path {
  explicit Path(std::string_view name)
      : whole(name.ends_with(".weight") ? name.substr(0, name.rfind('.')) : name),
        parent(whole.substr(0, whole.rfind('.') + 1)),
        last(whole.substr(parent.size())) {}

  std::string whole;
  std::string parent;  // with its final dot
  std::string last;
};

bool is_mlp(const Path& path) { return is_among(path.last, {"gate_proj", "up_proj", "down_proj"}); }

// In GLM-5.3-Flash: the MLPs, and of attention only the plain projections of the sparse layers.
bool is_fp8_in_flash(const Path& path, const std::set<std::string>& latent_attention) {
  return is_mlp(path) || (latent_attention.contains(path.parent) && path.last != "kv_b_proj");
}

// In all others: every projection of a decoder layer but the router, MTP's input, and those with a row or so for each
// head. Granite's experts are saved as stacks, for which there is no FP8 form.
bool is_fp8_elsewhere(const Path& path) {
  return !is_among(path.last, {"gate", "weights_proj", "eh_proj", "embed_tokens", "head", "in_proj_a", "in_proj_b",
                               "shared_expert_gate"}) &&
         !contains(path.whole, ".block_sparse_moe.");
}

bool is_float32(const std::string& model_type, const Path& path) {
  if (is_router_bias(path.whole)) return true;
  if (model_type == "deepseek_v32") return path.last.ends_with("norm") || path.parent.ends_with("norm.");
  return is_among(path.last, {"A_log", "dt_bias", "hc_attn_base", "hc_attn_scale", "hc_ffn_base", "hc_ffn_scale"});
}

// The names under which loaders look a tensor up among the modules that are not FP8.
std::vector<std::string> listed_names(const std::string& name) {
  if (name.starts_with("model.visual.")) return {"model.visual", "visual"};
  const std::string module = Path(name).whole;
  std::vector<std::string> names{contains(module, ".experts.") ? served_module(name) : module};
  // SGLang has no language_model in its paths, and GLM-5.3-Flash's own list leaves it out too.
  if (constexpr std::string_view kNested = "model.language_model."; module.starts_with(kNested)) {
    names.push_back("model." + names.front().substr(kNested.size()));
  }
  return names;
}

// Each of those names, and every path that leads to one.
std::set<std::string> paths_to_fp8(std::span<const TensorInfo> tensors) {
  std::set<std::string> paths;
  for (const TensorInfo& tensor : tensors) {
    if (!is_fp8(tensor)) continue;
    std::vector<std::string> names = listed_names(tensor.name);
    names.push_back(Path(tensor.name).whole);
    for (std::string& path : names) {
      while (paths.insert(path).second) path = path.substr(0, path.rfind('.'));
    }
  }
  return paths;
}

}  // namespace

bool is_router_bias(std::string_view name) { return name.ends_with(".e_score_correction_bias"); }

bool is_quantizable(const TensorInfo& tensor) {
  return tensor.shape.size() == 2 && tensor.name.ends_with(".weight") && contains(tensor.name, ".layers.") &&
         !contains(tensor.name, "visual.") && is_fp8_elsewhere(Path(tensor.name));
}

void choose_published_types(const Config& config, std::span<TensorInfo> tensors) {
  const std::string model_type = config.text("model_type");
  std::set<std::string> latent_attention;
  for (const TensorInfo& tensor : tensors) {
    if (const Path path(tensor.name); path.last == "kv_b_proj") latent_attention.insert(path.parent);
  }
  for (TensorInfo& tensor : tensors) {
    if (!at::isFloatingType(tensor.type)) continue;
    const Path path(tensor.name);
    if (is_quantizable(tensor) && (model_type != "glm5_next" || is_fp8_in_flash(path, latent_attention))) {
      tensor.type = at::kFloat8_e4m3fn;
    } else {
      tensor.type = is_float32(model_type, path) ? at::kFloat : at::kBFloat16;
    }
  }
}

bool has_power_of_two_scales(const Config& config) {
  return config.has("quantization_config") && config.section("quantization_config").value("scale_fmt") == "ue8m0";
}

// vLLM also stacks an indexer's wk on its weights_proj, but widens an FP8 wk for that, as the published files need.
std::string served_module(const std::string& name) {
  if (const size_t at = name.find(".experts."); at != std::string::npos) return name.substr(0, at) + ".experts";
  const Path path(name);
  if (is_among(path.last, {"gate_proj", "up_proj"})) return path.parent + "gate_up_proj";
  if (is_among(path.last, {"q_a_proj", "kv_a_proj_with_mqa"})) return path.parent + "fused_qkv_a_proj";
  if (is_among(path.last, {"in_proj_qkv", "in_proj_z"})) return path.parent + "in_proj_qkvz";
  if (is_among(path.last, {"in_proj_b", "in_proj_a"})) return path.parent + "in_proj_ba";
  if (is_among(path.last, {"f_b_proj", "g_b_proj"})) return path.parent + "fused_fg_b_proj";
  if (is_among(path.last, {"q_proj", "k_proj", "v_proj", "b_proj", "f_a_proj", "g_a_proj"})) {
    return path.parent + "qkv_proj";
  }
  return path.whole;
}

std::optional<std::string> routed_beside(const std::string& name) {
  const size_t at = name.find(".shared_experts.");
  return at == std::string::npos ? std::nullopt : std::optional(name.substr(0, at) + ".experts");
}

void describe_fp8(Json& config, std::span<const TensorInfo> tensors, std::array<int64_t, 2> block,
                  const std::function<bool(size_t index)>& is_news) {
  if (std::ranges::none_of(tensors, is_fp8)) {
    erase_quantization(config);
    return;
  }
  if (!config.contains("quantization_config")) erase_quantization(config);  // a nested one is written anew
  Json& scheme = config["quantization_config"];
  if (!scheme.is_object() || scheme.value("quant_method", Json()) != "fp8") {
    scheme = {{"activation_scheme", "dynamic"}, {"fmt", "e4m3"}, {"quant_method", "fp8"}};
  }
  scheme["weight_block_size"] = block;

  const std::set<std::string> untrue = paths_to_fp8(tensors);
  const auto update = [&](const char* key) {
    Json list = Json::array();
    std::set<std::string> listed;
    const auto add = [&](const std::string& module) {
      if (!untrue.contains(module) && listed.insert(module).second) list.push_back(module);
    };
    for (const Json& entry : scheme.value(key, Json())) {
      if (entry.is_string()) add(entry.get<std::string>());
    }
    for (size_t index = 0; index < tensors.size(); ++index) {
      if (!is_fp8(tensors[index]) && is_news(index)) std::ranges::for_each(listed_names(tensors[index].name), add);
    }
    if (!list.empty() || scheme.contains(key)) scheme[key] = list;
  };
  update("modules_to_not_convert");
  if (scheme.contains("ignored_layers")) update("ignored_layers");  // where there is one, the servers read it instead
}

}  // namespace gloam
