#include "model/index_pattern.h"

#include "base/log.h"

namespace gloam {
namespace {

std::string spelled_out(const Config& config, const std::string& key) {
  if (config.value(key).is_string()) return config.text(key);
  std::string pattern;
  for (const std::string& type : config.texts(key)) {
    config.check(type == "full" || type == "shared", key, " holds \"", type,
                 R"(", but may hold only "full" and "shared".)");
    pattern += type == "full" ? 'F' : 'S';
  }
  return pattern;
}

std::string periodic(const Config& config, int64_t layers) {
  const int64_t period = std::max<int64_t>(config.integer("index_topk_freq", 0, 1), 1);
  const int64_t offset = config.integer("index_skip_topk_offset", 0, 2);
  std::string pattern;
  for (int64_t layer = 0; layer < layers; ++layer) {
    pattern += std::max<int64_t>(layer - offset + 1, 0) % period == 0 ? 'F' : 'S';
  }
  return pattern;
}

bool is_pattern(const std::string& pattern) {
  return pattern.starts_with('F') && pattern.find_first_not_of("FS") == std::string::npos;
}

}  // namespace

std::string read_index_pattern(const Config& config, int64_t layers, const std::optional<std::string>& chosen) {
  const int64_t all_layers = config.size("num_hidden_layers");
  if (chosen) {
    require<UsageError>(is_pattern(*chosen) && (std::ssize(*chosen) == all_layers || std::ssize(*chosen) == layers),
                        "--index-pattern ", *chosen, " must start with F, and have an F or an S for each of the ",
                        layers, " layers.");
    return chosen->substr(0, layers);
  }
  const std::string for_vllm =
      config.has("index_topk_pattern") ? spelled_out(config, "index_topk_pattern") : periodic(config, all_layers);
  const std::string pattern = config.has("indexer_types") ? spelled_out(config, "indexer_types") : for_vllm;
  config.check(is_pattern(pattern) && std::ssize(pattern) >= all_layers, "the IndexShare pattern is ", pattern,
               ", but must start with a full layer (F), and have an F or an S for each of the ", all_layers,
               " layers.");
  if (config.has("index_topk_pattern") && pattern != for_vllm) {
    log::warning("the config's indexer_types (", pattern, ") and index_topk_pattern (", for_vllm,
                 ") differ. gloam and transformers follow the first, and vLLM the second.");
  }
  return pattern.substr(0, layers);
}

void write_index_pattern(Json& config, const std::string& pattern) {
  std::vector<std::string> types;
  for (const char letter : pattern) types.emplace_back(letter == 'F' ? "full" : "shared");
  config["indexer_types"] = types;
  config["index_topk_pattern"] = pattern;
}

}  // namespace gloam
