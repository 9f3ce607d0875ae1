#include "weights/checkpoint_writer.h"

#include "formats/fp8_form.h"
#include "ops/precision/float8.h"
#include "ops/precision/rounding.h"
#include "weights/inventory.h"
#include "weights/serving.h"

namespace gloam {
namespace {

constexpr at::ScalarType kFp8 = at::kFloat8_e4m3fn;

// A tensor changes its precision in bands of about so many elements, so that no second whole copy of it exists.
constexpr int64_t kBandElements = int64_t{1} << 22U;

// Bands of whole blocks.
std::vector<Range> bands_of(const Shape& shape, int64_t block_rows) {
  const int64_t width = c10::multiply_integers(shape.begin() + 1, shape.end());
  return pieces({0, shape[0]}, round_up(ceil_div(kBandElements, std::max<int64_t>(width, 1)), block_rows));
}

// A box of a matrix that is to become FP8.
Stored among_blocks(const Tensor& values, const Box& box, const Tensor& scales, std::array<int64_t, 2> block) {
  Stored part = Stored::float8_blocks(values.detach().cpu().contiguous(), scales, block);
  part.origin = {box.ranges[0].begin, box.ranges[1].begin};
  return part;
}

// gloam writes the makers' FP8 form from any values. A matrix of another scheme it can only copy.
bool is_only_copied(const TensorInfo& tensor) {
  return tensor.type == kFourBits || (tensor.quantized && tensor.quantized->scheme->method != "fp8");
}

void write_scales(const std::string& name, const Tensor& scales, TensorFileWriter& files) {
  files.write(name + kScaleSuffix, Box::whole(scales.sizes()), scales);
}

}  // namespace

CheckpointWriter::CheckpointWriter(Json config, std::optional<at::ScalarType> type, World& world)
    : config_(std::move(config), "the saved config"),
      type_(type),
      world_(&world),
      block_(type ? kPublishedBlock : read_block_size(config_).value_or(kPublishedBlock)),
      power_of_two_scales_(has_power_of_two_scales(config_)) {}

void CheckpointWriter::add_unchanged(const Weights& source, const TensorInfo& original, const std::string& name) {
  if ((type_ || quantizer_ != nullptr) && is_cache_scale(original.name)) return;
  entries_.push_back({.original = original, .source = &source, .changed_as = original.tuned ? name : ""});
}

void CheckpointWriter::add_new(const TensorInfo& original, std::function<Tensor()> values) {
  entries_.push_back({.original = original, .values = std::move(values)});
}

void CheckpointWriter::add_changed(const TensorInfo& original, const std::string& name, std::function<Tensor()> values,
                                   Witness witness) {
  entries_.push_back(
      {.original = original, .values = std::move(values), .changed_as = name, .witness = std::move(witness)});
}

void CheckpointWriter::add_trained(const TensorInfo& original, const Parameter& parameter,
                                   std::optional<at::ScalarType> exact_type) {
  entries_.push_back(
      {.original = original, .changed_as = parameter.name, .parameter = &parameter, .exact_type = exact_type});
}

// `widened` has the served modules of which a matrix has changed. Afterwards only what is copied has parts.
void CheckpointWriter::widen_unless_copied(TensorInfo& info, const std::unordered_set<std::string>& widened) const {
  const bool must_widen = is_only_copied(info) && (type_ || widened.contains(served_module(info.name)) ||
                                                   widened.contains(routed_beside(info.name).value_or("")));
  if (must_widen || (quantizer_ != nullptr && (info.type == kFp8 || info.type == kFourBits))) {
    info.type = declared_type(text_config(config_)) == at::kHalf ? at::kHalf : at::kBFloat16;
    info.quantized = nullptr;
  }
  if (!is_only_copied(info)) info.quantized = nullptr;
}

std::vector<TensorInfo> CheckpointWriter::choose_types() const {
  std::vector<TensorInfo> saved;
  saved.reserve(entries_.size());
  std::unordered_set<std::string> widened;
  for (const Entry& entry : entries_) {
    saved.push_back(entry.original);
    saved.back().tuned = !entry.changed_as.empty();
    if (entry.came_quantized() && entry.source == nullptr) widened.insert(served_module(entry.original.name));
  }
  for (TensorInfo& info : saved) widen_unless_copied(info, widened);
  if (type_ == kFp8) {
    choose_published_types(config_, saved);
    return saved;
  }
  for (size_t index = 0; index < saved.size(); ++index) {
    TensorInfo& info = saved[index];
    if (info.quantized || !at::isFloatingType(info.type)) continue;
    // A shared expert follows the routed ones and not the reverse, which would double the checkpoint.
    const std::string module = routed_beside(info.name).value_or(served_module(info.name));
    if (info.type == kFp8 && widened.contains(module)) info.type = at::kBFloat16;
    info.type = is_router_bias(info.name) ? at::kFloat : entries_[index].exact_type.value_or(type_.value_or(info.type));
  }
  if (quantizer_ != nullptr) quantizer_->choose(config_, saved);
  return saved;
}

Tensor CheckpointWriter::new_scales(const TensorInfo& saved) const {
  return at::zeros(block_counts(saved.shape, block_), at::kFloat);
}

void CheckpointWriter::turn_peaks_into_scales(const std::string& name, const Tensor& peaks) const {
  require(peaks.isfinite().all().item<bool>(), name,
          " has values that are not finite, and FP8 blocks cannot hold them.");
  peaks.copy_(scales_for(peaks, power_of_two_scales_));
}

// A block may lie on several ranks. They exchange their peaks before any writes, so no exchange waits for a disk.
void CheckpointWriter::agree_on_trained_scales(const std::vector<TensorInfo>& saved) {
  std::vector<Entry*> quantized;
  Tensors own_peaks;
  for (size_t index = 0; index < saved.size(); ++index) {
    Entry& entry = entries_[index];
    if (entry.parameter == nullptr || saved[index].type != kFp8) continue;
    entry.scales = new_scales(saved[index]);
    if (const Placement& placement = entry.parameter->placement; placement.owns_shard()) {
      ops::find_block_peaks(among_blocks(entry.parameter->shard, placement.shard(), entry.scales, block_));
    }
    quantized.push_back(&entry);
    own_peaks.push_back(entry.scales.flatten());
  }
  if (quantized.empty()) return;
  world_->meet();
  // A maximum over ranks may drop a NaN.
  const Tensor own = at::cat(own_peaks).nan_to_num_(INFINITY, INFINITY);
  const Tensor peaks = world_->all().all_reduce(own, Reduction::kMax);
  int64_t offset = 0;
  for (Entry* entry : quantized) {
    entry->scales = peaks.narrow(0, offset, entry->scales.numel()).view(entry->scales.sizes());
    turn_peaks_into_scales(entry->original.name, entry->scales);
    offset += entry->scales.numel();
  }
}

Stored CheckpointWriter::rounded(const Entry& entry, const TensorInfo& saved, const Box& box, const Stored& part) {
  if (saved.tuned) return ops::rounded_without_bias(part, box, {entry.changed_as, saved.type, saved.shape});
  return saved.type == kFp8 ? ops::encoded(part) : ops::converted(part, saved.type);
}

void CheckpointWriter::write_trained(const Entry& entry, const TensorInfo& saved, TensorFileWriter& files) const {
  if (const Placement& placement = entry.parameter->placement; placement.owns_shard()) {
    for (const Range rows : bands_of(placement.shard().shape(), 1)) {
      const Box box = placement.shard().rows(rows);
      const Tensor values = rows_of(entry.parameter->shard, rows);
      const Stored band = saved.type == kFp8 ? among_blocks(values, box, entry.scales, block_) : values;
      files.write(saved.name, box, rounded(entry, saved, box, band).values);
    }
  }
  if (saved.type == kFp8 && world_->leads()) write_scales(saved.name, entry.scales, files);
}

void CheckpointWriter::write_whole(const Entry& entry, const TensorInfo& saved, TensorFileWriter& files) const {
  const Stored whole = entry.whole();
  const Box box = Box::whole(saved.shape);
  const bool as_it_came =
      whole.values.scalar_type() == saved.type && (saved.type != kFp8 || whole.encoding.block == block_);
  if (as_it_came || saved.shape.empty()) {
    files.write(saved.name, box, whole.values);
    if (saved.type == kFp8) write_scales(saved.name, whole.scales, files);
    if (entry.witness) entry.witness(box.ranges[0], whole);
    return;
  }
  const Tensor scales = saved.type == kFp8 ? new_scales(saved) : Tensor();
  for (const Range rows : bands_of(saved.shape, block_[0])) {
    Stored band = whole.slice(0, rows);
    if (scales.defined() || saved.tuned) band = ops::converted(band, at::kFloat);
    if (scales.defined()) {
      band = among_blocks(band.values, box.rows(rows), scales, block_);
      ops::find_block_peaks(band);
      turn_peaks_into_scales(saved.name, rows_of(scales, {rows.begin / block_[0], ceil_div(rows.end, block_[0])}));
    }
    band = rounded(entry, saved, box.rows(rows), band);
    files.write(saved.name, box.rows(rows), band.values);
    if (entry.witness) entry.witness(rows, band);
  }
  if (scales.defined()) write_scales(saved.name, scales, files);
}

void CheckpointWriter::write_parts(const Entry& entry, const TensorInfo& saved, TensorFileWriter& files) const {
  const std::vector<TensorInfo>& parts = saved.quantized->parts;
  if (quantizer_ == nullptr) {
    for (const TensorInfo& part : parts) {
      files.write(part.name, Box::whole(part.shape), entry.source->view_part(part.name));
    }
    return;
  }
  const Stored codes = quantizer_->encode(saved, [&](const std::string& name) {
    const auto is_named = [&](const Entry& other) { return other.original.name == name; };
    return ops::converted((name == saved.name ? entry : *std::ranges::find_if(entries_, is_named)).whole(), at::kFloat);
  });
  const Tensors values = parts_of(codes, *saved.quantized->scheme);
  for (size_t index = 0; index < parts.size(); ++index) {
    files.write(parts[index].name, Box::whole(parts[index].shape), values[index]);
  }
  if (entry.witness) entry.witness({0, saved.shape[0]}, codes);
}

void CheckpointWriter::describe_precision(Json& config, const std::vector<TensorInfo>& saved) const {
  if (quantizer_ != nullptr) return describe_quantized(config, saved);
  if (std::ranges::none_of(saved, is_only_copied)) {
    return describe_fp8(config, saved, block_,
                        [&](size_t index) { return type_ == kFp8 || entries_[index].came_quantized(); });
  }
  std::vector<std::string> widened;
  for (size_t index = 0; index < saved.size(); ++index) {
    if (entries_[index].came_quantized() && !saved[index].quantized) widened.push_back(saved[index].name);
  }
  describe_widened(config, widened);
}

Json CheckpointWriter::saved_config(const std::vector<TensorInfo>& saved) const {
  Json config = config_.values();
  add_server_keys(config);
  // transformers rounds every tensor to the config's type as it loads.
  const bool is_exact = std::ranges::any_of(entries_, [](const Entry& entry) { return entry.exact_type.has_value(); });
  if (type_ || is_exact) {
    const char* name = type_.value_or(at::kFloat) == at::kFloat ? "float32" : "bfloat16";
    if (config.contains("torch_dtype")) config["torch_dtype"] = name;
    if (config.contains("dtype") || !config.contains("torch_dtype")) config["dtype"] = name;
    if (config.contains("text_config") && config["text_config"].contains("dtype")) {
      config["text_config"]["dtype"] = name;
    }
  }
  describe_precision(config, saved);
  return config;
}

void CheckpointWriter::write(const fs::path& folder, const TextFiles& text, int64_t most_shard_bytes) {
  const std::vector<TensorInfo> saved = choose_types();
  agree_on_trained_scales(saved);
  std::vector<Outgoing> tensors;
  for (size_t index = 0; index < saved.size(); ++index) {
    const Entry& entry = entries_[index];
    const TensorInfo& info = saved[index];
    const bool own_turn = static_cast<int64_t>(index) % world_->size() == world_->rank();  // at a whole tensor
    std::vector<TensorInfo> parts = info.quantized ? info.quantized->parts : std::vector{info};
    if (!info.quantized && info.type == kFp8) {
      parts.push_back({info.name + kScaleSuffix, at::kFloat, block_counts(info.shape, block_)});
    }
    tensors.push_back({parts.front(), [this, &entry, &info, own_turn](TensorFileWriter& files) {
                         if (entry.parameter != nullptr) return write_trained(entry, info, files);
                         if (!own_turn) return;
                         info.quantized ? write_parts(entry, info, files) : write_whole(entry, info, files);
                         if (entry.source != nullptr) entry.source->release(info.name);
                       }});
    // These are written along with the codes.
    for (const TensorInfo& part : std::span(parts).subspan(1)) tensors.push_back({part, [](TensorFileWriter&) {}});
  }
  write_tensors(folder, "model", tensors, *world_, most_shard_bytes);
  world_->together([&] {
    if (!world_->leads()) return;
    Json config = saved_config(saved);
    text.describe_in(config);
    write_json(folder / "config.json", config);
    text.write(folder);
  });
}

}  // namespace gloam
