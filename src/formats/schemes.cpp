#include "formats/schemes.h"

#include "base/error.h"

namespace gloam {
namespace {

using kernels::kCodesInWord;

constexpr at::ScalarType kFp8 = at::kFloat8_e4m3fn;
constexpr uint32_t kAwqOrder = 0x73625140;
constexpr uint32_t kOneForEachZero = 0x11111111;

// clang-format off
constexpr auto kSchemes = std::to_array<Scheme>({
    {"fp8", "fp8", {"weight", kFp8}, {"weight_scale_inv", at::kFloat}},
    {"fp8", "compressed-tensors", {"weight", kFp8}, {"weight_scale", at::kFloat}},
    {"fp8", "modelopt", {"weight", kFp8}, {"weight_scale", at::kFloat}},
    {.name = "nvfp4", .method = "modelopt", .codes = {"weight", at::kByte}, .scales = {"weight_scale", kFp8},
     .outer = "weight_scale_2", .group_size = 16, .format = {.floats = true}},
    {.name = "nvfp4", .method = "compressed-tensors", .codes = {"weight_packed", at::kByte}, .scales = {"weight_scale", kFp8},
     .outer = "weight_global_scale", .group_size = 16, .format = {.floats = true, .divides = true}},
    {.name = "mxfp4", .method = "compressed-tensors", .codes = {"weight_packed", at::kByte}, .scales = {"weight_scale", at::kByte},
     .group_size = 32, .format = {.floats = true}},
    {.name = "int4", .method = "compressed-tensors", .codes = {"weight_packed", at::kInt}, .scales = {"weight_scale", at::kBFloat16},
     .zeros = "weight_zero_point", .groups = "weight_g_idx", .shape = "weight_shape"},
    {.name = "awq", .method = "awq", .codes = {"qweight", at::kInt}, .scales = {"scales", at::kBFloat16},
     .zeros = "qzeros", .transposed = true, .format = {.packs_outputs = true, .order = kAwqOrder}},
    {.name = "gptq", .method = "gptq", .codes = {"qweight", at::kInt}, .scales = {"scales", at::kBFloat16},
     .zeros = "qzeros", .groups = "g_idx", .transposed = true, .format = {.zero_bias = kOneForEachZero}},
    {.name = "gptq", .method = "gptq_v2", .codes = {"qweight", at::kInt}, .scales = {"scales", at::kBFloat16},
     .zeros = "qzeros", .groups = "g_idx", .transposed = true},
});
// clang-format on

// They serve a server that quantises activations too. They go where their matrix goes.
constexpr std::array kActivationScales = {"input_scale", "input_global_scale", "input_zero_point", "output_scale"};

// With its final dot.
std::string module_of(const std::string& name) { return name.substr(0, name.rfind('.') + 1); }

bool is_wide(at::ScalarType type) { return type == at::kFloat || type == at::kBFloat16 || type == at::kHalf; }
bool suits(at::ScalarType found, at::ScalarType wanted) {
  return found == wanted || (is_wide(found) && is_wide(wanted));
}

Shape as_stored(Shape shape, const Scheme& scheme) {
  if (scheme.transposed) std::ranges::reverse(shape);
  return shape;
}

// Of those whose codes this tensor could be, the one whose scales are there, and then the config's own.
const Scheme* scheme_of(const TensorInfo& tensor, const MappedTensors& tensors, const SchemeHints& hints) {
  const std::string module = module_of(tensor.name);
  const Scheme* best = nullptr;
  int best_score = -1;
  for (const Scheme& scheme : kSchemes) {
    if (tensor.type != scheme.codes.type || tensor.name != module + scheme.codes.name) continue;
    const auto scales = tensors.find(module + scheme.scales.name);
    const bool has_scales = scales != tensors.end() && suits(scales->second.info().type, scheme.scales.type);
    const int score = (has_scales ? 2 : 0) + (scheme.method == hints.method ? 1 : 0);
    if (score > best_score) std::tie(best, best_score) = std::pair(&scheme, score);
  }
  return best;
}

class Pairing {
 public:
  Pairing(const TensorInfo& codes, const Scheme& scheme, const MappedTensors& tensors, const SchemeHints& hints,
          const std::string& where)
      : codes_(codes), scheme_(scheme), tensors_(tensors), hints_(hints), where_(where) {}

  TensorInfo matrix() const {
    check(!hints_.method.empty(), "the config has no quantization_config.");
    // These differ only in the order of their bits.
    check(!scheme_.transposed || scheme_.method == hints_.method, "the config's quant_method is ", hints_.method, ".");
    check(codes_.shape.size() == 2 && std::ranges::min(codes_.shape) > 0, "is not a matrix.");
    const TensorInfo& scales = part(scheme_.scales.name);
    TensorInfo matrix{module_of(codes_.name) + "weight", codes_.type, logical_shape(), codes_.tuned};
    std::set<std::string> present = hints_.required;
    for (const char* name : {scheme_.zeros, scheme_.groups}) {
      if (name != nullptr && has(name)) present.insert(name);
    }
    matrix = quantized_as(
        matrix, scheme_, scheme_.is_fp8() ? fp8_block(matrix.shape, scales) : groups_of(matrix.shape, scales), present);
    auto found = std::make_shared<Quantization>(*matrix.quantized);
    for (TensorInfo& wanted : found->parts) {
      const TensorInfo& stored = part(wanted.name.substr(wanted.name.rfind('.') + 1));
      const bool both_single = c10::multiply_integers(stored.shape) == 1 && c10::multiply_integers(wanted.shape) == 1;
      require(stored.shape == wanted.shape || both_single, where_, ": ", stored.name, " has shape ",
              at::IntArrayRef(stored.shape), ", but the config's block size gives ", at::IntArrayRef(wanted.shape),
              " for ", describe(), ".");
      const bool is_shape = scheme_.shape != nullptr && stored.name.ends_with(scheme_.shape);
      require(is_shape || suits(stored.type, wanted.type), where_, ": ", stored.name, " has type ", stored.type,
              ", which gloam does not read beside ", describe(), ".");
      wanted = stored;
    }
    for (const char* name : kActivationScales) {
      if (scheme_.method != "fp8" && has(name)) found->parts.push_back(part(name));
    }
    matrix.quantized = std::move(found);
    return matrix;
  }

 private:
  std::string describe() const { return scheme_.is_fp8() ? "FP8" : concat("4-bit ", scheme_.name); }

  template <typename... Parts>
  void check(bool condition, const Parts&... parts) const {
    if (!condition) fail(where_, ": ", codes_.name, " is ", describe(), ", but ", parts...);
  }

  bool has(const std::string& name) const { return tensors_.contains(module_of(codes_.name) + name); }

  const TensorInfo& part(const std::string& name) const {
    check(has(name), module_of(codes_.name), name, " is missing.");
    return tensors_.at(module_of(codes_.name) + name).info();
  }

  Shape logical_shape() const {
    Shape shape = as_stored(codes_.shape, scheme_);
    if (scheme_.is_fp8()) return shape;
    shape[scheme_.format.packs_outputs ? 0 : 1] *= 2 * static_cast<int64_t>(at::elementSize(codes_.type));
    check(shape[1] % kCodesInWord == 0, "its ", shape[1], " columns are no multiple of ", kCodesInWord, ".");
    return shape;
  }

  // If none fits, the first is the one to complain about.
  BlockSize fp8_block(const Shape& shape, const TensorInfo& scales) const {
    std::vector<BlockSize> blocks = hints_.fp8_blocks;
    if (scheme_.method != "fp8") blocks.insert(blocks.end(), {{1, shape[1]}, {shape[0], shape[1]}});
    check(!blocks.empty(), "the config states no size of its blocks.");
    const Shape counts = c10::multiply_integers(scales.shape) == 1 ? Shape{1, 1} : scales.shape;
    const auto found = std::ranges::find(blocks, counts, [&](BlockSize block) { return block_counts(shape, block); });
    return found == blocks.end() ? blocks.front() : *found;
  }

  BlockSize groups_of(const Shape& shape, const TensorInfo& scales) const {
    if (scheme_.group_size > 0) return {1, scheme_.group_size};
    const int64_t count = scales.shape.size() == 2 ? std::max<int64_t>(as_stored(scales.shape, scheme_)[1], 1) : 1;
    const int64_t even = ceil_div(shape[1], count);
    if (std::ranges::count(hints_.group_sizes, even) > 0) return {1, even};
    const auto stated =
        std::ranges::find(hints_.group_sizes, count, [&](int64_t size) { return ceil_div(shape[1], size); });
    return {1, stated == hints_.group_sizes.end() ? even : *stated};
  }

  const TensorInfo& codes_;
  const Scheme& scheme_;
  const MappedTensors& tensors_;
  const SchemeHints& hints_;
  const std::string& where_;
};

// Nothing if they are in order. Kernels index by them, so they are checked here.
Tensor irregular_groups(const Tensor& groups, const Stored& matrix, const std::string& name) {
  require(groups.min().item<int64_t>() >= 0 && groups.max().item<int64_t>() < matrix.scales.size(1), name,
          " names a group that has no scale. Download or copy the file again.");
  const bool is_regular = groups.equal(at::arange(groups.size(0), at::kInt).floor_divide(matrix.encoding.block[1]));
  return is_regular ? Tensor() : groups.unsqueeze(0);
}

}  // namespace

const Scheme& find_scheme(std::string_view name, std::string_view method) {
  const auto* found =
      std::ranges::find_if(kSchemes, [&](const Scheme& each) { return each.name == name && each.method == method; });
  require(found != kSchemes.end(), "gloam does not read ", name, " weights under the quant_method ", method, ".");
  return *found;
}

TensorInfo quantized_as(TensorInfo matrix, const Scheme& scheme, BlockSize block,
                        const std::set<std::string>& required) {
  auto stored = std::make_shared<Quantization>(Quantization{&scheme, block, {}});
  const auto add = [&](const char* name, at::ScalarType type, const Shape& shape) {
    stored->parts.push_back({module_of(matrix.name) + name, type, as_stored(shape, scheme)});
  };
  Shape codes = matrix.shape;
  if (!scheme.is_fp8()) {
    codes[scheme.format.packs_outputs ? 0 : 1] /= 2 * static_cast<int64_t>(at::elementSize(scheme.codes.type));
  }
  const Shape blocks = block_counts(matrix.shape, block);
  add(scheme.codes.name, scheme.codes.type, codes);
  add(scheme.scales.name, scheme.scales.type, blocks);
  if (scheme.outer != nullptr) add(scheme.outer, at::kFloat, {1});
  if (scheme.zeros != nullptr && required.contains(scheme.zeros)) {
    add(scheme.zeros, at::kInt, {ceil_div(blocks[0], kCodesInWord), blocks[1]});
  }
  if (scheme.groups != nullptr && required.contains(scheme.groups)) add(scheme.groups, at::kInt, {matrix.shape[1]});
  if (scheme.shape != nullptr) add(scheme.shape, at::kLong, {2});
  stored->parts.front().tuned = matrix.tuned;
  matrix.type = scheme.is_fp8() ? kFp8 : kFourBits;
  matrix.quantized = std::move(stored);
  return matrix;
}

std::map<std::string, TensorInfo> find_quantized(const MappedTensors& tensors, const SchemeHints& hints,
                                                 const std::string& where) {
  std::map<std::string, TensorInfo> found;
  std::vector<TensorInfo> matrices;
  for (const auto& [name, tensor] : tensors) {
    found.emplace_hint(found.end(), name, tensor.info());
    if (const Scheme* scheme = scheme_of(tensor.info(), tensors, hints)) {
      matrices.push_back(Pairing(tensor.info(), *scheme, tensors, hints, where).matrix());
    }
  }
  for (const TensorInfo& matrix : matrices) {
    for (const TensorInfo& part : matrix.quantized->parts) found.erase(part.name);
    require(found.emplace(matrix.name, matrix).second, where, ": it holds ", matrix.name, " twice: as it is, and as ",
            matrix.quantized->parts.front().name, ". The folder may mix two checkpoints.");
  }
  for (const auto& [name, tensor] : found) {
    require(tensor.type != kFp8 || tensor.quantized, where, ": ", name,
            " is FP8, but is neither a module's weight nor the scales of one.");
  }
  return found;
}

Stored view_quantized(const TensorInfo& matrix, const MappedTensors& tensors) {
  const Quantization& stored = *matrix.quantized;
  const Scheme& scheme = *stored.scheme;
  const auto view = [&](const char* name) {
    const auto found = name == nullptr ? tensors.end() : tensors.find(module_of(matrix.name) + name);
    if (found == tensors.end()) return Tensor();
    const bool is_bytes = name == scheme.codes.name && scheme.codes.type == at::kByte;
    const Tensor values = is_bytes ? found->second.as_words().view() : found->second.view();
    return scheme.transposed ? values.t() : values;
  };
  const Tensor scales = view(scheme.scales.name);
  if (scheme.is_fp8()) {
    return Stored::float8_blocks(view(scheme.codes.name),
                                 scales.to(at::kFloat).view(block_counts(matrix.shape, stored.block)), stored.block);
  }
  Stored result = Stored::nibbles(view(scheme.codes.name), scales.dim() == 2 ? scales : scales.view({1, 1}),
                                  stored.block[1], scheme.format);
  result.zeros = view(scheme.zeros);
  if (scheme.outer != nullptr) result.outer = view(scheme.outer).to(at::kFloat).view({1, 1});
  if (const Tensor groups = view(scheme.groups); groups.defined()) {
    result.groups = irregular_groups(groups, result, module_of(matrix.name) + scheme.groups);
  }
  return result;
}

Tensors parts_of(const Stored& matrix, const Scheme& scheme) {
  Tensors parts{matrix.values.view(scheme.codes.type), matrix.scales};
  if (scheme.outer != nullptr) parts.push_back(matrix.outer.view({1}));
  if (scheme.shape != nullptr) parts.push_back(index_tensor(matrix.shape().vec()));
  return parts;
}

int64_t stored_bytes(const TensorInfo& tensor) {
  if (!tensor.quantized) return tensor.bytes();
  int64_t bytes = 0;
  for (const TensorInfo& part : tensor.quantized->parts) bytes += part.bytes();
  return bytes;
}

}  // namespace gloam
