#include "formats/checkpoint.h"

#include <sys/mman.h>
#include <unistd.h>

#include <charconv>

#include "base/checksum.h"
#include "base/random.h"
#include "formats/config_defaults.h"
#include "formats/tensor_names.h"

namespace gloam {
namespace {

constexpr size_t kWindowBytes = 4096;
constexpr size_t kSampledWindows = size_t{1} << 15U;  // of all tensors together, unless that leaves them too few
constexpr size_t kLeastWindows = 3;
constexpr size_t kSampledStarts = 256;
constexpr size_t kStartBytes = 256;

// Starts to read just these pages. A page fault would read their surroundings too, which can be megabytes.
void request_pages(std::string_view mapped) {
  const size_t into_page = reinterpret_cast<uintptr_t>(mapped.data()) % sysconf(_SC_PAGESIZE);
  madvise(const_cast<char*>(mapped.data()) - into_page, mapped.size() + into_page, MADV_WILLNEED);
}

// Evenly spaced windows, from its first byte to its last.
uint64_t sample_in_strides(const MappedTensor& tensor, size_t most_windows) {
  const std::string_view bytes = tensor.bytes();
  std::vector<std::string_view> windows;
  if (bytes.size() <= most_windows * kWindowBytes) {
    windows.push_back(bytes);
  } else {
    for (size_t window = 0; window < most_windows; ++window) {
      windows.push_back(bytes.substr(window * (bytes.size() - kWindowBytes) / (most_windows - 1), kWindowBytes));
    }
  }
  std::ranges::for_each(windows, request_pages);
  uint64_t hash = 0;
  for (const std::string_view window : windows) hash = derive(hash, checksum(window));
  tensor.release();
  return hash;
}

}  // namespace

std::optional<std::array<int64_t, 2>> read_block_size(const Config& config) {
  const Config owner =
      config.has("quantization_config") || !config.has("text_config") ? config : config.section("text_config");
  if (!owner.has("quantization_config")) return std::nullopt;
  const Config scheme = owner.section("quantization_config");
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
  const std::string model_type = config.text("model_type", "");
  if (!config.has("text_config")) return with_transformers_defaults(config, model_type);
  Json text = config.section("text_config").values();
  if (config.has("tie_word_embeddings")) text["tie_word_embeddings"] = config.value("tie_word_embeddings");
  return with_transformers_defaults(Config(text, config.where() + ": text_config"), model_type);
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
  const Tensor values = tensors_.at(name).view();
  const auto scales = scales_.find(name);
  return scales == scales_.end() ? values : Stored::float8_blocks(values, scales->second.view().to(at::kFloat), block_);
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

uint64_t Weights::fingerprint(ByteSample sample) const {
  const size_t windows = std::max(kSampledWindows / std::max<size_t>(tensors_.size(), 1), kLeastWindows);
  uint64_t hash = 0;
  size_t index = 0;
  for (const auto& [name, tensor] : tensors_) {
    hash = derive(hash, concat(name, tensor.info().type, at::IntArrayRef(tensor.info().shape)));
    if (sample == ByteSample::kStrides) {
      hash = derive(hash, sample_in_strides(tensor, windows));
      if (scales_.contains(name)) hash = derive(hash, sample_in_strides(scales_.at(name), windows));
    } else if (index++ % (tensors_.size() / kSampledStarts + 1) == 0) {
      hash = derive(hash, tensor.bytes().substr(0, kStartBytes));
    }
  }
  return hash;
}

Weights read_model_weights(const fs::path& folder, const Config& config, const TensorFilter& wanted) {
  const auto block = read_block_size(config);
  return {with_published_names(read_tensor_files(folder, "model", wanted), config), folder.string(), block};
}

}  // namespace gloam
