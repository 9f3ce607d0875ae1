#include "weights/inspection.h"

#include <unordered_map>

#include "model/layers/router.h"
#include "ops/precision/float8.h"
#include "weights/loading.h"
#include "weights/whole_modules.h"

namespace gloam {
namespace {

struct PartRule {
  std::string_view name;
  std::string_view mark;  // in the names of its tensors
};

// A tensor belongs to the last part whose mark it has.
constexpr auto kParts = std::to_array<PartRule>({{"embedding", "embed_tokens."},
                                                 {"norms and connections", "norm."},
                                                 {"norms and connections", ".hc_"},
                                                 {"attention", ".self_attn."},
                                                 {"indexers", ".indexer."},
                                                 {"attention", ".linear_attn."},
                                                 {"Mamba", ".mamba."},
                                                 {"dense MLPs", "mlp."},
                                                 {"routers", ".mlp.gate."},
                                                 {"routers", ".router."},
                                                 {"shared experts", ".shared_expert"},
                                                 {"routed experts", ".experts."},
                                                 {"head", "lm_head."},
                                                 {"vision tower", "visual."},
                                                 {"vision tower", "vision_tower."},
                                                 {"vision tower", "mm_projector."}});
constexpr std::string_view kMtpPart = "MTP block";
constexpr std::string_view kOtherPart = "others";

std::string_view part_of(const std::string& name, int64_t layers) {
  if (layer_of(name) >= layers || name.starts_with("mtp.")) return kMtpPart;
  std::string_view part = kOtherPart;
  for (const PartRule& rule : kParts) {
    if (name.find(rule.mark) != std::string::npos) part = rule.name;
  }
  return part;
}

std::string precision_name(const TensorInfo& tensor) {
  return tensor.quantized ? std::string(tensor.quantized->scheme->name)
                          : std::string(c10::getDtypeNames(tensor.type).first);
}

// "model.layers.3.mlp.experts.17.up_proj" is "mlp.experts.*.up_proj".
std::string within_layer(const std::string& module) {
  constexpr std::string_view kLayer = ".layers.*.";
  const std::string kind = kind_of(module);
  const size_t at = kind.find(kLayer);
  return at == std::string::npos ? kind : kind.substr(at + kLayer.size());
}

// For each row of the matrix, [rows], in float64. The change is never formed: |b A|^2 = b (A A') b'.
Tensor squared_change(const PeftAdapter& adapter, const std::string& module, const Shape& shape) {
  const int64_t rank = adapter.config.rank(module);
  const auto factor = [&](char letter, const Shape& expected) {
    adapter.factors.check(factor_name(module, letter), expected);
    return adapter.factors.view(factor_name(module, letter)).values.to(at::kDouble);
  };
  const Tensor a = factor('A', {rank, shape[1]});
  const Tensor b = factor('B', {shape[0], rank}) * adapter.config.scale(module);
  return (b.mm(a.mm(a.t())) * b).sum(1);
}

Tensor squared_base(const Weights* base, const Parameter& weight) {
  constexpr int64_t kRowsAtOnce = 1024;
  Tensor squares = at::zeros({weight.shape[0]}, at::kDouble);
  if (base == nullptr) return squares;
  base->check(weight.name, weight.shape);
  const Stored matrix = base->view(weight.name);
  for (const Range rows : pieces({0, weight.shape[0]}, kRowsAtOnce)) {
    rows_of(squares, rows)
        .copy_(at::linalg_vector_norm(ops::converted(matrix.slice(0, rows), at::kFloat), 2, Shape{1}));
  }
  base->release(weight.name);
  return squares.square_();
}

}  // namespace

std::vector<ModelPart> sort_into_parts(const Model& model, std::span<const TensorInfo> tensors) {
  std::vector<ModelPart> parts;
  parts.reserve(kParts.size() + 2);
  for (const PartRule& rule : kParts) parts.push_back({rule.name});
  parts.insert(parts.end(), {{kMtpPart}, {kOtherPart}});
  const int64_t layers = model.config().size("num_hidden_layers");
  for (const TensorInfo& tensor : tensors) {
    ModelPart& part = *std::ranges::find(parts, part_of(tensor.name, layers), &ModelPart::name);
    part.totals.add(tensor);
    part.parameters += c10::multiply_integers(tensor.shape);
    part.precisions.insert(precision_name(tensor));
  }
  std::erase_if(parts, [](const ModelPart& part) { return part.totals.tensors == 0; });
  return parts;
}

int64_t active_parameters(const Model& model) {
  double active = 0;
  for (const Parameter& parameter : model.registry().parameters) {
    const Router* router = parameter.routed ? model.layer(parameter.unit - 1).mlp().router() : nullptr;
    const auto elements = static_cast<double>(c10::multiply_integers(parameter.shape));
    active += router == nullptr ? elements
                                : elements * static_cast<double>(router->experts_per_token()) /
                                      static_cast<double>(router->experts());
  }
  return std::llround(active);
}

TensorFindings compare_with_files(const Model& model, const Weights& weights) {
  TensorFindings findings;
  std::unordered_set<std::string_view> declared;
  for (const Parameter& parameter : model.registry().parameters) {
    declared.insert(parameter.name);
    const TensorInfo* stored = weights.find(parameter.name);
    if (stored == nullptr) {
      findings.missing.push_back(parameter.name);
    } else if (stored->shape != parameter.shape) {
      findings.misshapen.push_back(parameter.name);
    }
  }
  for (const TensorInfo& tensor : weights.list()) {
    if (declared.contains(tensor.name)) continue;
    const bool carried = model.registry().carries(tensor.name) || original_of(model, tensor.name) != nullptr;
    (carried ? findings.unused : findings.unknown).push_back(tensor.name);
  }
  return findings;
}

AdapterFindings measure_adapter(Model& model, const PeftAdapter& adapter, const Weights* base) {
  std::unordered_map<std::string_view, const Parameter*> parameters;
  for (const Parameter& parameter : model.registry().parameters) parameters.emplace(parameter.name, &parameter);
  AdapterFindings findings;
  std::map<std::pair<std::optional<int64_t>, std::string>, size_t> places;
  const auto add = [&](const std::string& path, const std::string& rows, const Tensor& squares) {
    const ModuleChange entry{layer_of(path), within_layer(path), rows, {}};
    const auto [place, is_new] = places.try_emplace({entry.layer, entry.module + rows}, findings.changes.size());
    if (is_new) findings.changes.push_back(entry);
    const Tensor sums = squares.sum(0);
    findings.changes[place->second].change.add({sums[0].item<double>(), sums[1].item<double>()});
  };

  std::unordered_set<std::string> used;
  for (const Projection& projection : model.registry().projections) {
    const std::string& module = projection.name();
    if (adapter.factors.find(factor_name(module, 'A')) == nullptr) continue;
    used.insert({factor_name(module, 'A'), factor_name(module, 'B')});
    const Parameter& weight = *parameters.at(projection.weight_name());
    const Tensor squares = at::stack({squared_change(adapter, module, weight.shape), squared_base(base, weight)}, 1);
    if (!matches_target(module, "kv_b_proj")) {
      add(module, "", squares);
      continue;
    }
    for (const Bands::Band& band : weight.bands.parts) {
      add(module, band.name, band_rows(squares, 0, weight.bands.block, band.rows));
    }
  }
  for (const auto& [name, parameter] : whole_tensors(model, adapter.config)) {
    used.insert(name);
    findings.whole.push_back(name.substr(kPeftPrefix.size()));
  }
  for (const auto& [name, table] : adapter.config.tables()) {
    if (used.insert(name).second) findings.whole.push_back(name.substr(kPeftPrefix.size()));
  }
  for (const TensorInfo& tensor : adapter.factors.list()) {
    if (!used.contains(tensor.name)) findings.unknown.push_back(tensor.name);
  }
  return findings;
}

}  // namespace gloam
