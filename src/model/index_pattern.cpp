#include "model/index_pattern.h"

namespace gloam {
namespace {

constexpr const char* kAdaptersFile = "index_pattern.json";
constexpr int64_t kAdaptersFormat = 1;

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
  const char* key = config.has("indexer_types") ? "indexer_types" : "index_topk_pattern";
  const std::string pattern = config.has(key) ? spelled_out(config, key) : periodic(config, all_layers);
  config.check(is_pattern(pattern) && std::ssize(pattern) >= all_layers, "the IndexShare pattern is ", pattern,
               ", but must start with a full layer (F), and have an F or an S for each of the ", all_layers,
               " layers.");
  return pattern.substr(0, layers);
}

void require_one_index_pattern(const Config& config) {
  if (!config.has("indexer_types") || !config.has("index_topk_pattern")) return;
  const std::string types = spelled_out(config, "indexer_types");
  const std::string pattern = spelled_out(config, "index_topk_pattern");
  const int64_t layers = config.size("num_hidden_layers");
  config.check(types.substr(0, layers) == pattern.substr(0, layers), "indexer_types is ", types,
               " and index_topk_pattern is ", pattern,
               ", and programs differ in which they read. Correct one, or say which is meant with --index-pattern.");
}

void write_index_pattern(Json& config, const std::string& pattern) {
  std::vector<std::string> types;
  for (const char letter : pattern) types.emplace_back(letter == 'F' ? "full" : "shared");
  config["indexer_types"] = types;
  config["index_topk_pattern"] = pattern;
  // Megatron and slime read only the frequency.
  if (periodic({config, "the saved config"}, std::ssize(pattern)) == pattern) return;
  for (const char* key : {"index_topk_freq", "index_skip_topk_offset"}) config.erase(key);
}

std::optional<std::string> read_adapters_pattern(const fs::path& adapter) {
  if (!fs::exists(adapter / kAdaptersFile)) return std::nullopt;
  const Config file = Config::read(adapter / kAdaptersFile);
  file.check(file.size("format_version") <= kAdaptersFormat, "it has format ", file.size("format_version"),
             ", and this gloam reads up to ", kAdaptersFormat, ". Upgrade gloam.");
  return file.text("index_topk_pattern");
}

void write_adapters_pattern(const fs::path& adapter, const std::string& pattern) {
  write_json(adapter / kAdaptersFile, {{"format_version", kAdaptersFormat}, {"index_topk_pattern", pattern}});
}

}  // namespace gloam
