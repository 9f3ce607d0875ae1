#include "model/adapters.h"

#include <unordered_set>

#include "base/log.h"
#include "model/loading.h"
#include "model/serving.h"
#include "model/whole_modules.h"

namespace gloam {
namespace {

bool is_routed(const std::string& name) {
  return name.starts_with("experts.") || name.find(".experts.") != std::string::npos;
}

bool means(const std::string& target, const Model& model, const Projection& projection) {
  if (target == "vllm") return projection.in_all_linear() && !why_vllm_ignores(model, projection);
  if (target == "all-linear") return projection.in_all_linear();
  if (target == "experts") return is_routed(projection.name());
  return matches_target(projection.name(), target) && is_routed(projection.name()) == is_routed(target);
}

constexpr const char* kWhyNotAdaptable =
    ". Indexers and routers take no adapter: no gradient of the language loss reaches the one, and PEFT cannot load "
    "the other.";

// PEFT's own "all-linear" takes in the indexers. No gradient reaches them there either, so their B is still zero.
bool is_inert(const Weights& stored, const std::string& module) {
  const std::string b = factor_name(module, 'B');
  return stored.find(b) != nullptr && !stored.view(b).values.any().item<bool>();
}

std::vector<std::string> short_names(const Model& model) {
  std::set<std::string> names{"all-linear", "vllm"};
  for (const Projection& projection : model.registry().projections) {
    if (projection.can_adapt()) {
      names.insert(is_routed(projection.name()) ? "experts" : split(projection.name(), '.').back());
    }
  }
  return {names.begin(), names.end()};
}

// Returns the factors that it declared.
template <typename Chosen>
std::vector<Parameter*> add_factors(Model& model, const LoraConfig& config, bool trainable, const Chosen& chosen) {
  std::deque<Parameter>& parameters = model.registry().parameters;
  const size_t first = parameters.size();
  for (Projection& projection : model.registry().projections) {
    if (chosen(projection)) projection.add_adapter(config.rank(projection.name()), config.scale(projection.name()));
  }
  std::vector<Parameter*> factors;
  for (size_t index = first; index < parameters.size(); ++index) {
    parameters[index].trainable = trainable;
    factors.push_back(&parameters[index]);
  }
  return factors;
}

void check_unused(const Model& model, const Weights& stored, const std::unordered_set<std::string>& used,
                  bool trainable) {
  std::vector<std::string> strangers;
  std::vector<std::string> left_out;
  for (const TensorInfo& tensor : stored.list()) {
    if (used.contains(tensor.name)) continue;
    const bool carried =
        tensor.name.starts_with(kPeftPrefix) && model.registry().carries(tensor.name.substr(kPeftPrefix.size()));
    (carried && !trainable ? left_out : strangers).push_back(tensor.name);
  }
  require(strangers.empty(), stored.where(), ": the model in use has no place for ", list_some(strangers),
          ". Check that the adapter was made for this model, with the same --layers.");
  if (!left_out.empty()) {
    log::warning("the adapter's tensors for layers that are not in use are left out: ", list_some(left_out), ".");
  }
}

}  // namespace

std::vector<std::string> resolve_targets(const Model& model, const std::vector<std::string>& targets) {
  std::vector<std::string> modules;
  std::set<std::string> matched;
  for (const Projection& projection : model.registry().projections) {
    for (const std::string& target : targets) {
      if (!means(target, model, projection)) continue;
      require(projection.can_adapt(), "--target-modules names ", projection.name(), kWhyNotAdaptable);
      matched.insert(target);
      if (modules.empty() || modules.back() != projection.name()) modules.push_back(projection.name());
    }
  }
  for (const std::string& target : targets) {
    if (matched.contains(target)) continue;
    const std::vector<std::string> names = short_names(model);
    fail<UsageError>("--target-modules ", target, " matches no module of this model, which has ", join(names), ".",
                     suggestion(target, names));
  }
  return modules;
}

std::vector<std::string> adapted_modules(const Model& model) {
  std::vector<std::string> modules;
  for (const Projection& projection : model.registry().projections) {
    if (projection.adapted()) modules.push_back(projection.name());
  }
  return modules;
}

void declare_adapter(Model& model, const LoraConfig& config) {
  add_factors(model, config, /*trainable=*/true, [&](const Projection& projection) {
    const std::string& module = projection.name();
    // A short name that also ends the names of routed experts does not reach them.
    if (is_routed(module)) return config.targets_stacked(module) || config.lists(module);
    return projection.can_adapt() && config.targets(module, projection.in_all_linear());
  });
}

void add_fresh_adapter(Model& model, const LoraConfig& config, uint64_t seed) {
  const auto chosen = [&](const Projection& projection) { return config.lists(projection.name()); };
  for (Parameter* factor : add_factors(model, config, /*trainable=*/true, chosen)) {
    if (factor->placement.held) factor->assign(factor->initial_values(seed));
  }
}

void add_stored_adapter(Model& model, const PeftAdapter& adapter, const Weights& base, bool trainable) {
  const Weights& stored = adapter.factors;
  std::unordered_set<std::string> used;
  std::vector<std::string> inert;
  const auto chosen = [&](const Projection& projection) {
    const std::string& module = projection.name();
    const bool present =
        stored.find(factor_name(module, 'A')) != nullptr || stored.find(factor_name(module, 'B')) != nullptr;
    // transformers has no module for a router or one expert, so target_modules may match those in vain.
    if (!present && !projection.in_all_linear() && !adapter.config.targets_stacked(module)) return false;
    if (!projection.can_adapt()) {
      require(is_inert(stored, module), stored.where(), " changes ", module, kWhyNotAdaptable);
      used.insert({factor_name(module, 'A'), factor_name(module, 'B')});
      inert.push_back(module);
      return false;
    }
    const bool targeted = adapter.config.targets(module, projection.in_all_linear());
    require(present == targeted, stored.where(), ": ", kAdapterConfigFile, targeted ? " targets " : " does not target ",
            module, ", but the adapter ", present ? "has" : "lacks", " its tensor ", factor_name(module, 'A'), ".");
    // PEFT stores a copy of an adapted head, and loads it over the model's.
    if (const std::string copy = concat(kPeftPrefix, module, ".base_layer.weight"); stored.find(copy) != nullptr) {
      require(stored.view(copy).to_float32().equal(base.view(projection.weight_name()).to_float32()), stored.where(),
              ": ", copy, " differs from the model's ", projection.weight_name(),
              ". The adapter was made for another model, or with more tokens.");
      used.insert(copy);
    }
    return present;
  };
  for (Parameter* factor : add_factors(model, adapter.config, trainable, chosen)) {
    load(*factor, stored, factor->name);
    if (!trainable && factor->placement.held) factor->assign(stored.view(factor->name).to_float32());
    used.insert(factor->name);
  }
  for (const WholeTensor& whole : whole_tensors(model, adapter.config)) used.insert(whole.name);

  check_unused(model, stored, used, trainable);
  require(!used.empty(), stored.where(), ": the adapter has no tensor for the layers in use.");
  if (trainable && !adapter.config.config().value("target_parameters").empty()) {
    log::info("The adapter's stacked experts are trained and saved one by one, each projection with an A of its own.");
  }
  if (!inert.empty()) {
    log::warning("the adapter's factors for ", list_some(inert), " are zero and cannot learn, so they are left out.");
  }
}

}  // namespace gloam
