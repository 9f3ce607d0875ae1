#include "formats/checkpoint.h"

#include <charconv>

#include "base/random.h"

namespace gloam {
namespace {

constexpr std::array<std::string_view, 13> kTextFiles = {"tokenizer.json",
                                                         "tokenizer_config.json",
                                                         "tokenizer.model",
                                                         "special_tokens_map.json",
                                                         "added_tokens.json",
                                                         "vocab.json",
                                                         "vocab.txt",
                                                         "merges.txt",
                                                         "chat_template.jinja",
                                                         "chat_template.json",
                                                         "generation_config.json",
                                                         "preprocessor_config.json",
                                                         "processor_config.json"};

constexpr std::string_view kTemplateFolder = "additional_chat_templates";

}  // namespace

std::optional<std::array<int64_t, 2>> read_block_size(const Config& config) {
  if (!config.has("quantization_config")) return std::nullopt;
  const Config scheme = config.section("quantization_config");
  scheme.check(scheme.text("quant_method", "absent") == "fp8", "quant_method is ",
               scheme.text("quant_method", "absent"),
               ". gloam reads float32, bfloat16, float16 and block-scaled fp8 checkpoints.");
  scheme.expect("fmt", "e4m3");
  const Json& sizes = scheme.value("weight_block_size");
  scheme.check(sizes.is_array() && sizes.size() == 2, "weight_block_size must list two sizes.");
  const Config block({{"rows", sizes[0]}, {"columns", sizes[1]}}, "weight_block_size");
  return std::array{block.size("rows"), block.size("columns")};
}

std::optional<int64_t> layer_of(std::string_view name) {
  constexpr std::string_view kLayers = ".layers.";
  const size_t at = name.find(kLayers);
  if (at == std::string_view::npos) return std::nullopt;
  const std::string_view rest = name.substr(at + kLayers.size());
  int64_t layer = 0;
  const std::errc status = std::from_chars(rest.begin(), rest.end(), layer).ec;
  return status == std::errc() ? std::optional(layer) : std::nullopt;
}

TensorFilter in_first_layers(std::optional<int64_t> layers) {
  if (!layers) return nullptr;
  return [count = *layers](const std::string& name) { return layer_of(name).value_or(0) < count; };
}

Config read_model_config(const fs::path& folder) {
  require(fs::exists(folder / "config.json"), folder.string(), " has no config.json.",
          fs::exists(folder / "adapter_config.json")
              ? " It holds an adapter: give it as --adapter, and its base as --model."
              : " --model wants a Hugging Face checkpoint folder or a hub id.");
  return Config::read(folder / "config.json");
}

Config text_config(const Config& config) {
  if (!config.has("text_config")) return config;
  Json text = config.section("text_config").values();
  if (config.has("tie_word_embeddings")) text["tie_word_embeddings"] = config.value("tie_word_embeddings");
  return Config(text, config.where() + ": text_config");
}

Weights::Weights(MappedTensors tensors, std::string where, std::optional<std::array<int64_t, 2>> block)
    : tensors_(std::move(tensors)), where_(std::move(where)), block_(block.value_or(std::array<int64_t, 2>{1, 1})) {
  for (const TensorInfo& info : list()) {
    if (info.type != at::kFloat8_e4m3fn) continue;
    auto scales = tensors_.extract(info.name + kScaleSuffix);
    require(block.has_value(), where_, ": ", info.name, " is FP8, but the config has no quantization_config.");
    require(!scales.empty(), where_, ": ", info.name, " is FP8, but ", info.name, kScaleSuffix, " is missing.");
    require(info.shape.size() == 2, where_, ": ", info.name, " is FP8, but is not a matrix.");
    const Shape blocks = block_counts(info.shape, block_);
    require(scales.mapped().info().shape == blocks, where_, ": ", scales.key(), " has shape ",
            at::IntArrayRef(scales.mapped().info().shape), ", but the config's block size gives ",
            at::IntArrayRef(blocks), ".");
    scales_.emplace(info.name, std::move(scales.mapped()));
  }
}

std::vector<TensorInfo> Weights::list() const {
  std::vector<TensorInfo> infos;
  infos.reserve(tensors_.size());
  for (const auto& [name, tensor] : tensors_) infos.push_back(tensor.info());
  return infos;
}

const TensorInfo* Weights::find(const std::string& name) const {
  const auto found = tensors_.find(name);
  return found == tensors_.end() ? nullptr : &found->second.info();
}

Stored Weights::view(const std::string& name) const {
  Stored stored(tensors_.at(name).view());
  if (const auto scales = scales_.find(name); scales != scales_.end()) {
    stored.scales = scales->second.view().to(at::kFloat);
    stored.block = block_;
  }
  return stored;
}

void Weights::check(const std::string& name, const Shape& shape) const {
  const TensorInfo* info = find(name);
  require(info != nullptr, where_, ": the tensor ", name, " is missing. The config calls for it, with shape ",
          at::IntArrayRef(shape), ".");
  require(info->shape == shape, where_, ": the tensor ", name, " has shape ", at::IntArrayRef(info->shape),
          ", but the config calls for ", at::IntArrayRef(shape), ".");
  constexpr std::array kReadable = {at::kFloat, at::kBFloat16, at::kHalf, at::kFloat8_e4m3fn};
  require(std::ranges::count(kReadable, info->type) > 0, where_, ": the tensor ", name, " has type ", info->type,
          ". gloam reads float32, bfloat16, float16 and fp8 weights.");
}

uint64_t Weights::fingerprint() const {
  constexpr size_t kSampledTensors = 256;
  constexpr size_t kSampledBytes = 256;
  uint64_t hash = 0;
  size_t index = 0;
  for (const auto& [name, tensor] : tensors_) {
    hash = derive(hash, concat(name, tensor.info().type, at::IntArrayRef(tensor.info().shape)));
    if (index++ % (tensors_.size() / kSampledTensors + 1) == 0) {
      hash = derive(hash, tensor.bytes().substr(0, kSampledBytes));
    }
  }
  return hash;
}

Weights read_model_weights(const fs::path& folder, const Config& config, const TensorFilter& wanted) {
  const auto block = read_block_size(config);
  return {read_tensor_files(folder, "model", wanted), folder.string(), block};
}

std::vector<fs::path> text_files(const fs::path& folder) {
  std::vector<fs::path> files;
  for (const std::string_view name : kTextFiles) {
    if (fs::is_regular_file(folder / name)) files.emplace_back(name);
  }
  for (const fs::path& file : list_folder(folder / kTemplateFolder)) {
    if (file.extension() == ".jinja") files.push_back(kTemplateFolder / file.filename());
  }
  return files;
}

bool is_checkpoint_file(const std::string& name) {
  return name == "config.json" || name == kTemplateFolder || name == "model.safetensors.index.json" ||
         std::ranges::count(kTextFiles, name) > 0 || (name.starts_with("model") && name.ends_with(".safetensors"));
}

}  // namespace gloam
