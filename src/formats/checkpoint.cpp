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
  return with_quantization_of(folder, Config::read(folder / "config.json"));
}

Config text_config(const Config& config) {
  const std::string model_type = config.text("model_type", "");
  if (!config.has("text_config")) return with_transformers_defaults(config, model_type);
  Json text = config.section("text_config").values();
  if (config.has("tie_word_embeddings")) text["tie_word_embeddings"] = config.value("tie_word_embeddings");
  return with_transformers_defaults(Config(text, config.where() + ": text_config"), model_type);
}

Weights::Weights(MappedTensors tensors, std::string where, const SchemeHints& hints)
    : tensors_(std::move(tensors)), where_(std::move(where)), entries_(find_quantized(tensors_, hints, where_)) {}

std::vector<TensorInfo> Weights::list() const {
  std::vector<TensorInfo> infos;
  infos.reserve(entries_.size());
  for (const auto& [name, info] : entries_) infos.push_back(info);
  return infos;
}

const TensorInfo* Weights::find(const std::string& name) const {
  const auto found = entries_.find(name);
  return found == entries_.end() ? nullptr : &found->second;
}

Stored Weights::view(const std::string& name) const {
  const TensorInfo& info = entries_.at(name);
  return info.quantized ? view_quantized(info, tensors_) : Stored(view_part(name));
}

std::vector<const MappedTensor*> Weights::parts_of(const TensorInfo& tensor) const {
  if (!tensor.quantized) return {&tensors_.at(tensor.name)};
  std::vector<const MappedTensor*> parts;
  parts.reserve(tensor.quantized->parts.size());
  for (const TensorInfo& part : tensor.quantized->parts) parts.push_back(&tensors_.at(part.name));
  return parts;
}

void Weights::release(const std::string& name) const {
  for (const MappedTensor* part : parts_of(entries_.at(name))) part->release();
}

void Weights::check(const std::string& name, const Shape& shape) const {
  const TensorInfo* info = find(name);
  require(info != nullptr, where_, ": the tensor ", name, " is missing. The config calls for it, with shape ",
          at::IntArrayRef(shape), ".");
  require(info->shape == shape, where_, ": the tensor ", name, " has shape ", at::IntArrayRef(info->shape),
          ", but the config calls for ", at::IntArrayRef(shape), ".");
  constexpr std::array kReadable = {at::kFloat, at::kBFloat16, at::kHalf};
  require(info->quantized || std::ranges::count(kReadable, info->type) > 0, where_, ": the tensor ", name, " has type ",
          info->type, ". gloam reads float32, bfloat16, float16, fp8 and 4-bit weights.");
}

uint64_t Weights::fingerprint(ByteSample sample) const {
  const size_t windows = std::max(kSampledWindows / std::max<size_t>(entries_.size(), 1), kLeastWindows);
  uint64_t hash = 0;
  size_t index = 0;
  for (const auto& [name, info] : entries_) {
    hash = derive(hash, concat(name, info.type, at::IntArrayRef(info.shape)));
    if (sample == ByteSample::kStrides) {
      for (const MappedTensor* part : parts_of(info)) hash = derive(hash, sample_in_strides(*part, windows));
    } else if (index++ % (entries_.size() / kSampledStarts + 1) == 0) {
      hash = derive(hash, parts_of(info).front()->bytes().substr(0, kStartBytes));
    }
  }
  return hash;
}

Weights read_model_weights(const fs::path& folder, const Config& config, const TensorFilter& wanted) {
  const SchemeHints hints = read_scheme_hints(config);
  return {with_published_names(read_tensor_files(folder, "model", wanted), config), folder.string(), hints};
}

}  // namespace gloam
