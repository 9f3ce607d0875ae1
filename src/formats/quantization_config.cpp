#include "formats/quantization_config.h"

#include <fnmatch.h>

#include "formats/fp8_form.h"
#include "formats/peft.h"

namespace gloam {
namespace {

constexpr const char* kKey = "quantization_config";
constexpr std::string_view kCompressed = "compressed-tensors";
constexpr std::string_view kRegex = "re:";
constexpr std::string_view kExcluded = "-:";

// A multimodal model may have it in the config of its text.
std::optional<Config> section_of(const Config& config) {
  const Config owner = !config.has(kKey) && config.has("text_config") ? config.section("text_config") : config;
  return owner.has(kKey) ? std::optional(owner.section(kKey)) : std::nullopt;
}

std::string method_of(const Config& scheme) {
  const std::string method = scheme.text("quant_method", scheme.has("quant_algo") ? "modelopt" : "absent");
  if (method.starts_with("modelopt")) return "modelopt";
  return method == "gptq" && scheme.text("checkpoint_format", scheme.text("format", "gptq")) == "gptq_v2" ? "gptq_v2"
                                                                                                          : method;
}

void expect_one_of(const Config& section, const std::string& key, const std::vector<std::string>& known) {
  section.check(!section.has(key) || std::ranges::count(known, section.text(key)) > 0, key, " is ",
                excerpt(section.value(key)), ", and gloam reads ", join(known), ".");
}

BlockSize block_in(const Config& section, const std::string& key) {
  const Json& sizes = section.value(key);
  section.check(sizes.is_array() && sizes.size() == 2, key, " must list two sizes.");
  const Config block({{"rows", sizes[0]}, {"columns", sizes[1]}}, key);
  return {block.size("rows"), block.size("columns")};
}

std::vector<Config> sections_in(const Config& scheme, const char* key) {
  std::vector<Config> sections;
  if (!scheme.has(key)) return sections;
  const Config all = scheme.section(key);
  for (const auto& item : all.values().items()) sections.push_back(all.section(item.key()));
  return sections;
}

std::vector<std::string> texts_in(const Config& section, const char* key) {
  return section.has(key) ? section.texts(key) : std::vector<std::string>();
}

// What one group of a config does to the weights of its modules.
struct Group {
  const Scheme* scheme;
  std::optional<BlockSize> block;  // nothing for whole rows
  std::set<std::string> required;
  std::vector<std::string> targets;
};

Group read_group(const Config& group, const std::string& method) {
  const Config weights = group.section("weights");
  const int64_t bits = weights.size("num_bits");
  const bool floats = weights.text("type") == "float";
  weights.check(bits == 4 || (bits == 8 && floats), "num_bits is ", bits, " and type is ", weights.text("type"),
                ". gloam reads 4-bit integers, 4-bit floats and 8-bit floats.");
  const int64_t size = weights.integer("group_size", -1, -1);
  const char* four_bit_floats = size == 32 ? "mxfp4" : "nvfp4";
  const char* four_bits = floats ? four_bit_floats : "int4";
  Group result{&find_scheme(bits == 8 ? "fp8" : four_bits, method), {}, {}, texts_in(group, "targets")};
  if (size > 0) result.block = {1, size};
  if (weights.has("block_structure")) result.block = block_in(weights, "block_structure");
  weights.check(!floats || weights.flag("symmetric", true), "symmetric is false, which gloam reads only of integers.");
  if (!weights.flag("symmetric", true)) result.required.insert(result.scheme->zeros);
  if (!floats && weights.value("actorder") == "group") result.required.insert(result.scheme->groups);
  return result;
}

std::vector<Group> read_groups(const Config& scheme) {
  const std::string method = method_of(scheme);
  std::vector<Group> groups;
  if (method == kCompressed || method == "modelopt") {
    const std::vector<std::string> algorithms{"NVFP4", "W4A16_NVFP4", "FP8", "FP8_PER_CHANNEL_PER_TOKEN",
                                              "MIXED_PRECISION"};
    const std::vector<std::string> formats{"nvfp4-pack-quantized", "mxfp4-pack-quantized", "pack-quantized",
                                           "float-quantized",      "naive-quantized",      "mixed-precision"};
    expect_one_of(scheme, "quant_algo", algorithms);
    expect_one_of(scheme, "format", formats);
    for (const Config& layer : sections_in(scheme, "quantized_layers")) expect_one_of(layer, "quant_algo", algorithms);
    scheme.check(scheme.value("transform_config").empty(),
                 "transform_config rotates the weights, which gloam does not implement.");
    for (const Config& group : sections_in(scheme, "config_groups")) {
      expect_one_of(group, "format", formats);
      if (group.has("weights")) groups.push_back(read_group(group, method));
    }
    if (groups.empty() && method == "modelopt") {
      groups.push_back(
          {&find_scheme(scheme.text("quant_algo").ends_with("NVFP4") ? "nvfp4" : "fp8", method), {}, {}, {}});
    }
    return groups;
  }
  scheme.check(method == "awq" || method.starts_with("gptq"), "quant_method is ", method,
               ". gloam reads fp8, modelopt, compressed-tensors, awq and gptq.");
  scheme.expect("bits", 4);
  scheme.expect("zero_point", true);
  if (method == "awq") expect_one_of(scheme, "version", {"gemm", "GEMM"});
  if (method != "awq") {
    expect_one_of(scheme, scheme.has("checkpoint_format") ? "checkpoint_format" : "format", {"gptq", "gptq_v2"});
  }
  for (const Config& exception : sections_in(scheme, "dynamic")) exception.expect("bits", 4);
  Group& all = groups.emplace_back(Group{&find_scheme(method == "awq" ? "awq" : "gptq", method), {}, {"qzeros"}, {}});
  if (const int64_t size = scheme.integer("group_size", -1, 128); size > 0) all.block = {1, size};
  if (scheme.flag("desc_act", false)) all.required.insert("g_idx");
  return groups;
}

// Each method has a syntax of its own for lists of modules.
bool is_listed(const std::string& module, const std::vector<std::string>& list, const Config& scheme) {
  const std::string method = method_of(scheme);
  return std::ranges::any_of(list, [&](const std::string& entry) {
    if (method == "awq") return module.find(entry) != std::string::npos;
    if (entry == "Linear" || entry == module || module.starts_with(entry + ".")) return true;
    if (method == "modelopt") return fnmatch(entry.c_str(), module.c_str(), 0) == 0;
    const std::string_view mark = method == kCompressed ? kRegex : kExcluded;
    return entry.starts_with(mark) && matches_whole(module, concat("(?:", entry.substr(mark.size()), ").*"), scheme);
  });
}

std::vector<std::string> ignored_by(const Config& scheme) {
  std::vector<std::string> list = texts_in(scheme, method_of(scheme) == "awq" ? "modules_to_not_convert" : "ignore");
  const Json& exceptions = scheme.value("dynamic");
  for (const auto& item : exceptions.items()) list.push_back(item.key());
  if (!scheme.has("config_groups") && !scheme.has("quant_algo") && !scheme.flag("lm_head", false)) {
    list.emplace_back("lm_head");
  }
  return list;
}

std::string module_of(const std::string& weight) { return weight.substr(0, weight.rfind('.')); }
bool is_routed(const std::string& name) { return name.find(".experts.") != std::string::npos; }

// Servers put the layers of a multimodal model under another path, and leave patterns as they are.
std::string pattern_of(const std::string& module) {
  const size_t at = module.find("model.layers.");
  return (at == std::string::npos ? "" : ".*") +
         join(split(module.substr(at == std::string::npos ? 0 : at), '.'), "\\.");
}

// All experts of a layer are one module to a server.
std::string for_compressed(const std::string& weight) {
  return is_routed(weight) ? concat(kRegex, pattern_of(served_module(weight)), "\\..*") : module_of(weight);
}

void add_to(Json& list, const std::string& entry) {
  if (std::ranges::count(list, Json(entry)) == 0) list.push_back(entry);
}

}  // namespace

std::optional<BlockSize> read_block_size(const Config& config) {
  const std::optional<Config> scheme = section_of(config);
  if (!scheme || method_of(*scheme) != "fp8") return std::nullopt;
  scheme->expect("fmt", "e4m3");
  return block_in(*scheme, "weight_block_size");
}

SchemeHints read_scheme_hints(const Config& config) {
  const std::optional<Config> scheme = section_of(config);
  if (!scheme) return {};
  if (const std::optional<BlockSize> block = read_block_size(config)) return {"fp8", {*block}};
  SchemeHints hints{method_of(*scheme)};
  std::optional<std::set<std::string>> required;
  for (const Group& group : read_groups(*scheme)) {
    if (group.block && group.scheme->is_fp8()) hints.fp8_blocks.push_back(*group.block);
    if (group.scheme->zeros == nullptr) continue;
    if (group.block) hints.group_sizes.push_back((*group.block)[1]);
    if (!required) required = group.required;
    std::erase_if(*required, [&](const std::string& part) { return !group.required.contains(part); });
  }
  hints.required = required.value_or(std::set<std::string>());
  return hints;
}

Config with_quantization_of(const fs::path& folder, Config config) {
  const fs::path file = folder / "hf_quant_config.json";
  if (section_of(config) || !fs::exists(file)) return config;
  Json scheme = Config::read(file).section("quantization").values();
  scheme.update({{"quant_method", "modelopt"}, {"ignore", scheme.value("exclude_modules", Json::array())}});
  scheme.erase("exclude_modules");
  Json values = config.values();
  values[kKey] = scheme;
  return {values, config.where()};
}

void quantize_as_listed(const Config& config, std::span<TensorInfo> tensors) {
  const std::optional<Config> scheme = section_of(config);
  if (!scheme) return;
  const std::vector<Group> groups = read_groups(*scheme);
  const std::vector<std::string> ignored = ignored_by(*scheme);
  const auto group_of = [&](const std::string& module) -> const Group* {
    if (is_listed(module, ignored, *scheme)) return nullptr;
    const Group* general = nullptr;  // a group that names the module wins over one for all
    for (const Group& group : groups) {
      const bool is_general = group.targets.empty() || group.targets == std::vector<std::string>{"Linear"};
      if (is_general) general = &group;
      if (!is_general && is_listed(module, group.targets, *scheme)) return &group;
    }
    return general;
  };
  std::map<std::string, const Group*> known;
  for (TensorInfo& tensor : tensors) {
    if (!is_quantizable(tensor) && !tensor.name.ends_with("lm_head.weight")) continue;
    const auto [entry, is_new] = known.try_emplace(is_routed(tensor.name) ? served_module(tensor.name) : tensor.name);
    if (is_new) entry->second = group_of(module_of(tensor.name));
    const Group* group = entry->second;
    if (group == nullptr) continue;
    const int64_t size = group->scheme->group_size > 0 ? group->scheme->group_size : tensor.shape[1];
    tensor = quantized_as(tensor, *group->scheme, group->block.value_or(BlockSize{1, size}), group->required);
  }
}

void erase_quantization(Json& config) {
  config.erase(kKey);
  if (config.contains("text_config")) config["text_config"].erase(kKey);
}

void describe_quantized(Json& config, std::span<const TensorInfo> tensors) {
  Json ignored = Json::array({"lm_head"});  // a tied one has no tensor
  Json weights;
  std::string format;
  for (const TensorInfo& tensor : tensors) {
    if (!tensor.quantized) {
      if (tensor.shape.size() == 2 && tensor.name.ends_with(".weight")) add_to(ignored, for_compressed(tensor.name));
      continue;
    }
    const bool floats = tensor.quantized->scheme->format.floats;
    format = floats ? "nvfp4-pack-quantized" : "pack-quantized";
    weights = {{"num_bits", 4},
               {"type", floats ? "float" : "int"},
               {"symmetric", true},
               {"dynamic", false},
               {"strategy", floats ? "tensor_group" : "group"},
               {"group_size", tensor.quantized->block[1]}};
    if (floats) weights["scale_dtype"] = "torch.float8_e4m3fn";
  }
  erase_quantization(config);
  const Json group{
      {"targets", Json::array({"Linear"})}, {"weights", weights}, {"input_activations", nullptr}, {"format", format}};
  config[kKey] = {{"quant_method", kCompressed},
                  {"format", format},
                  {"quantization_status", "compressed"},
                  {"config_groups", {{"group_0", group}}},
                  {"ignore", ignored}};
}

// Some loaders look a module up by its own name, and some by that of the stack which they put it in.
void describe_widened(Json& config, const std::vector<std::string>& weights) {
  Json& scheme = config.contains(kKey) ? config[kKey] : config["text_config"][kKey];
  const std::string method = method_of({scheme, kKey});
  Json exceptions = Json::object();
  for (const std::string& weight : weights) {
    if (method == kCompressed) {
      add_to(scheme["ignore"], for_compressed(weight));
      continue;
    }
    const std::string stack = served_module(weight);
    const char* members = is_routed(weight) ? "*" : "";
    for (const std::string& module : {is_routed(weight) ? stack : module_of(weight), stack}) {
      if (method == "awq") add_to(scheme["modules_to_not_convert"], module);
      if (method == "modelopt") add_to(scheme["ignore"], module + members);
      if (method.starts_with("gptq")) exceptions[concat(kExcluded, pattern_of(module), "(\\..*)?$")] = Json::object();
    }
    if (!scheme.contains("quantized_layers")) continue;
    scheme["quantized_layers"].erase(stack);
    scheme["quantized_layers"].erase(module_of(weight));
  }
  if (exceptions.empty()) return;
  if (scheme["dynamic"].is_object()) exceptions.update(scheme["dynamic"]);  // the first match counts
  scheme["dynamic"] = exceptions;
}

}  // namespace gloam
