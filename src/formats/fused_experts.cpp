#include "formats/fused_experts.h"

#include <set>

namespace gloam {
namespace {

constexpr std::string_view kBank = ".experts";

// As PEFT stores them, for E experts and rank r.
struct StackedFactors {
  MappedTensor a;  // [E * r, in]: expert e has the r rows from e * r on
  MappedTensor b;  // [out, r * E]: expert e has the columns e, e + E, ...
  int64_t rank;
  int64_t experts;
  bool transposed = false;  // before PEFT 0.19, "in" and "out" are the other way round

  int64_t outer() const { return transposed ? a.info().shape[1] : b.info().shape[0]; }

  void add_expert(const std::string& module, int64_t expert, Range rows, MappedTensors& tensors) const {
    const std::string a_name = factor_name(module, 'A');
    const std::string b_name = factor_name(module, 'B');
    const int64_t a_width = a.info().shape[1];
    const int64_t b_width = rank * experts;
    const int64_t in_a = expert * rank * a_width;
    if (transposed) {
      tensors.emplace(a_name, b.part(a_name, {rank, b.info().shape[0]}, {{experts, b_width}, expert}));
      tensors.emplace(b_name, a.part(b_name, {rows.size(), rank}, {{1, a_width}, in_a + rows.begin}));
    } else {
      tensors.emplace(a_name, a.part(a_name, {rank, a_width}, {{a_width, 1}, in_a}));
      tensors.emplace(b_name, b.part(b_name, {rows.size(), rank}, {{b_width, experts}, expert + rows.begin * b_width}));
    }
  }
};

StackedFactors take_factors(MappedTensors& tensors, const std::string& wrapper, int64_t rank,
                            const std::string& where) {
  const auto take = [&](char factor) {
    auto node = tensors.extract(factor_name(wrapper, factor));
    require(!node.empty(), where, ": ", kAdapterConfigFile, " has target_parameters, but the adapter lacks ",
            factor_name(wrapper, factor), ".");
    return std::move(node.mapped());
  };
  StackedFactors factors{take('A'), take('B'), rank, 0};
  const Shape& a = factors.a.info().shape;
  const Shape& b = factors.b.info().shape;
  require(a.size() == 2 && b.size() == 2 && a[0] == b[1] && a[0] % rank == 0, where, ": ", factors.a.info().name,
          " has shape ", at::IntArrayRef(a), " and its B ", at::IntArrayRef(b),
          ", which are not the stacked factors of experts of rank ", rank, ".");
  factors.experts = a[0] / rank;
  return factors;
}

// Nothing if the matrix is square, as GLM-5.3-Flash's gate_up_proj is.
std::optional<bool> shapes_are_transposed(const StackedFactors& factors, bool is_down, int64_t hidden) {
  const int64_t a_side = factors.a.info().shape[1];
  const int64_t b_side = factors.b.info().shape[0];
  if (a_side == b_side) return std::nullopt;
  return (is_down ? a_side : b_side) == hidden;
}

bool version_is_transposed(const Config& config) {
  config.check(config.has("peft_version"),
               "peft_version is missing, and the experts' matrices are square. PEFT turned ",
               "their factors round in 0.19, so add the version that wrote this adapter.");
  std::istringstream version(config.text("peft_version"));
  int major = 0;
  int minor = 0;
  char dot = 0;
  config.check(static_cast<bool>(version >> major >> dot >> minor), "peft_version is not of the form 0.19.1.");
  return std::pair(major, minor) < std::pair(0, 19);
}

void split_bank(const std::string& bank, MappedTensors& tensors, const LoraConfig& config, int64_t hidden,
                const std::string& where) {
  const auto first_expert = [&](const char* projection) { return concat(bank, ".0.", projection); };
  std::optional<StackedFactors> gate_up;
  std::optional<StackedFactors> down;
  std::optional<bool> transposed;
  if (config.targets_stacked(first_expert("down_proj"))) {
    down = take_factors(tensors, bank, config.rank(first_expert("down_proj")), where);
    transposed = shapes_are_transposed(*down, /*is_down=*/true, hidden);
  }
  if (config.targets_stacked(first_expert("gate_proj"))) {
    // PEFT wraps the bank once for each parameter, and gate_up_proj comes first.
    gate_up = take_factors(tensors, down ? bank + ".base_layer" : bank, config.rank(first_expert("gate_proj")), where);
    if (!transposed) transposed = shapes_are_transposed(*gate_up, /*is_down=*/false, hidden);
  }
  const auto add = [&](StackedFactors& factors, const char* projection, int64_t parts, int64_t part) {
    factors.transposed = transposed ? *transposed : version_is_transposed(config.config());
    for (int64_t expert = 0; expert < factors.experts; ++expert) {
      const std::string module = concat(bank, ".", expert, ".", projection);
      require(!tensors.contains(factor_name(module, 'A')), where, " adapts ", module, " twice: alone, and stacked.");
      factors.add_expert(module, expert, share(factors.outer(), parts, part), tensors);
    }
  };
  if (down) add(*down, "down_proj", 1, 0);
  if (!gate_up) return;
  add(*gate_up, "gate_proj", 2, 0);
  add(*gate_up, "up_proj", 2, 1);
}

}  // namespace

std::optional<std::string> bank_of(const std::string& module) {
  constexpr std::string_view kMember = ".experts.";
  const size_t at = module.find(kMember);
  const bool numbered = at != std::string::npos && module.find_first_of("0123456789", at) == at + kMember.size();
  return numbered ? std::optional(module.substr(0, at + kBank.size())) : std::nullopt;
}

std::optional<std::string> stacked_parameter(const std::string& module) {
  const std::optional<std::string> bank = bank_of(module);
  if (!bank) return std::nullopt;
  return *bank + (module.ends_with(".down_proj") ? ".down_proj" : ".gate_up_proj");
}

bool has_single_experts(const MappedTensors& tensors) {
  return std::ranges::any_of(tensors, [](const auto& entry) { return bank_of(entry.first).has_value(); });
}

void drop_padding(MappedTensors& tensors) {
  const auto is_zero = [&](const std::string& name) {
    const auto found = tensors.find(name);
    return found != tensors.end() && found->second.bytes().find_first_not_of('\0') == std::string_view::npos;
  };
  std::vector<std::string> padding;
  for (const auto& [a, tensor] : tensors) {
    if (!a.ends_with(".lora_A.weight") || !bank_of(a)) continue;
    const std::string b = a.substr(0, a.rfind("A.weight")) + "B.weight";
    if (is_zero(a) && is_zero(b)) padding.insert(padding.end(), {a, b});
  }
  for (const std::string& name : padding) tensors.erase(name);
}

MappedTensors split_fused_experts(MappedTensors tensors, const LoraConfig& config, int64_t hidden,
                                  const std::string& where) {
  const std::string ending = concat(kBank, ".lora_A.weight");
  std::set<std::string> banks;
  for (const auto& [name, tensor] : tensors) {
    if (name.starts_with(kPeftPrefix) && name.ends_with(ending)) {
      banks.insert(name.substr(kPeftPrefix.size(), name.size() - ending.size() + kBank.size() - kPeftPrefix.size()));
    }
  }
  for (const std::string& bank : banks) split_bank(bank, tensors, config, hidden, where);
  return tensors;
}

}  // namespace gloam
