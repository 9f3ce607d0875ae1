#include "weights/quantizer.h"

#include "base/log.h"
#include "base/random.h"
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
  if (has_experts && scheme_->format.floats) {
    log::warning("transformers 5.27 loads NVFP4 experts without their outer scales, and so computes another model. ",
                 "This one is for gloam and vLLM. For transformers, use --save-dtype int4.");
  }
}

// The matrix as its base has it, if that is with the scales that it is to have.
std::optional<Stored> Quantizer::in_same_form(const TensorInfo& matrix) const {
  const TensorInfo* stored = base_ != nullptr ? base_->find(matrix.name) : nullptr;
  if (stored == nullptr || !stored->quantized || stored->quantized->scheme->name != scheme_->name) return std::nullopt;
  Stored like = base_->view(matrix.name);
  const bool is_same = like.encoding.block == matrix.quantized->block &&
                       like.scales.scalar_type() == scheme_->scales.type && !like.zeros.defined() &&
                       !like.groups.defined();
  return is_same ? std::optional(std::move(like)) : std::nullopt;
}

float Quantizer::shared_peak(const std::string& name, const Values& values) {
  auto& [names, peak] = fused_.at(fused_name(name));
  if (peak) return *peak;
  float largest = 0;
  for (const std::string& each : names) largest = std::max(largest, values(each).abs().max().item<float>());
  return peak.emplace(largest);
}

// Rounding to the nearest has half the squared error, and favours no direction unless the matrix lies next to such
// codes already. It would then give them back, and lose what was learned.
Stored Quantizer::encode(const TensorInfo& matrix, const Values& values) {
  const int64_t group = matrix.quantized->block[1];
  const std::optional<Stored> like = in_same_form(matrix);
  const bool floats = scheme_->format.floats;
  const float peak = floats && !like ? shared_peak(matrix.name, values) : 0;
  const Tensor whole = values(matrix.name);
  require(whole.isfinite().all().item<bool>(), matrix.name,
          " has values that are not finite, and four bits cannot hold them.");
  Stored codes;
  if (like) {
    codes = ops::with_scales_of(*like, whole, derive(group, matrix.name));
  } else {
    codes = floats ? ops::to_nvfp4(whole, group, peak) : ops::to_int4(whole, group);
  }
  if (const TensorInfo* stored = base_ != nullptr ? base_->find(matrix.name) : nullptr;
      !like && stored != nullptr && stored->tuned) {
    log::warning_once(
        "these weights have been tuned. If that began from the same four bits, rounding undoes much of it. "
        "Merge an adapter straight into such a base, with the same --save-dtype.");
  }
  squares_ += squared_norm(whole);
  squared_error_ += squared_norm(ops::converted(codes, at::kFloat) - whole);
  return codes;
}

}  // namespace gloam
