#include "weights/quantizer.h"

#include "base/random.h"
#include "formats/checkpoint.h"
#include "formats/fp8_form.h"
#include "ops/precision/float8.h"
#include "ops/precision/nibbles.h"

namespace gloam {
namespace {

constexpr int64_t kIntegerGroup = 32;  // as Kimi K2.5 has it

bool is_routed(const TensorInfo& tensor) { return tensor.name.find(".experts.") != std::string::npos; }

// Each expert has outer scales of its own.
std::string fused_name(const std::string& name) {
  const size_t module = name.rfind('.', name.rfind('.') - 1);
  return name.substr(0, module) + served_module(name.substr(module));
}

double squared_norm(const Tensor& values) { return values.square().sum(at::kDouble).item<double>(); }

}  // namespace

void Quantizer::choose(const Config& config, std::vector<TensorInfo>& tensors) {
  const int64_t layers = text_config(config).size("num_hidden_layers");
  const auto is_in_use = [&](const TensorInfo& each) {
    return layer_of(each.name) < layers && !each.name.starts_with("mtp.");
  };
  const bool has_experts =
      std::ranges::any_of(tensors, [&](const TensorInfo& each) { return is_in_use(each) && is_routed(each); });
  const int64_t group = scheme_->group_size > 0 ? scheme_->group_size : kIntegerGroup;
  for (TensorInfo& tensor : tensors) {
    if (!is_quantizable(tensor) || !is_in_use(tensor) || is_routed(tensor) != has_experts) continue;
    require<UsageError>(tensor.shape[1] % group == 0, "--save-dtype ", scheme_->name, " takes columns in groups of ",
                        group, ", and ", tensor.name, " has ", tensor.shape[1], ". Choose another type.");
    tensor = quantized_as(tensor, *scheme_, {1, group});
    fused_[fused_name(tensor.name)].names.push_back(tensor.name);
  }
  require<UsageError>(!fused_.empty(), "--save-dtype ", scheme_->name,
                      " has nothing to act on: no loader takes this model's experts quantised.");
}

// A tuned matrix may have come from four bits, and its nearest codes would then be the old ones.
Stored Quantizer::encode(const TensorInfo& matrix, const Values& values) {
  const int64_t group = matrix.quantized->block[1];
  Fused& fused = fused_.at(fused_name(matrix.name));
  const auto peak_of = [](const Tensor& some) { return some.abs().max().item<float>(); };
  float peak = fused.peak.value_or(0);
  for (const std::string& other : fused.names) {
    if (scheme_->format.floats && !fused.peak && other != matrix.name) peak = std::max(peak, peak_of(values(other)));
  }
  const Tensor whole = values(matrix.name);
  require(whole.isfinite().all().item<bool>(), matrix.name,
          " has values that are not finite, and four bits cannot hold them.");
  fused.peak = peak = std::max(peak, peak_of(whole));

  const std::optional<uint64_t> key = matrix.tuned ? std::optional(derive(group, matrix.name)) : std::nullopt;
  Stored codes = scheme_->format.floats ? ops::to_nvfp4(whole, group, peak, key) : ops::to_int4(whole, group, key);
  squares_ += squared_norm(whole);
  squared_error_ += squared_norm(ops::converted(codes, at::kFloat) - whole);
  return codes;
}

}  // namespace gloam
