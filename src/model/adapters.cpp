#include "model/adapters.h"

#include <unordered_set>

#include "base/log.h"
#include "model/loading.h"

namespace gloam {
namespace {

bool is_routed(const std::string& name) {
  return name.starts_with("experts.") || name.find(".experts.") != std::string::npos;
}

bool means(const std::string& target, const Projection& projection) {
  if (target == "all-linear") return projection.in_all_linear();
  if (target == "experts") return is_routed(projection.name());
  return matches_target(projection.name(), target) && is_routed(projection.name()) == is_routed(target);
}

void require_adaptable(const Projection& projection, const std::string& asker) {
  require(projection.can_adapt(), asker, " names ", projection.name(),
          ". Indexers and routers take no adapter: no gradient of the language loss reaches the one, and PEFT cannot "
          "load the other.");
}

std::vector<std::string> short_names(const Model& model) {
  std::set<std::string> names{"all-linear"};
  for (const Projection& projection : model.registry().projections) {
    if (projection.can_adapt())
      names.insert(is_routed(projection.name()) ? "experts" : split(projection.name(), '.').back());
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

}  // namespace

std::vector<std::string> resolve_targets(const Model& model, const std::vector<std::string>& targets) {
  std::vector<std::string> modules;
  std::set<std::string> matched;
  for (const Projection& projection : model.registry().projections) {
    for (const std::string& target : targets) {
      if (!means(target, projection)) continue;
      require_adaptable(projection, "--target-modules");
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

void add_fresh_adapter(Model& model, const LoraConfig& config, uint64_t seed) {
  const std::vector<std::string> listed = config.config().texts("target_modules");
  const std::unordered_set<std::string> modules(listed.begin(), listed.end());
  const auto chosen = [&](const Projection& projection) { return modules.contains(projection.name()); };
  for (Parameter* factor : add_factors(model, config, /*trainable=*/true, chosen)) {
    if (factor->placement.held) factor->assign(factor->initial_values(seed));
  }
}

void add_stored_adapter(Model& model, const PeftAdapter& adapter, bool trainable) {
  const Weights& stored = adapter.factors;
  const auto chosen = [&](const Projection& projection) {
    const std::string& module = projection.name();
    const bool present =
        stored.find(factor_name(module, 'A')) != nullptr || stored.find(factor_name(module, 'B')) != nullptr;
    if (!present && !projection.in_all_linear()) return false;  // transformers has no module for a router or one expert
    const bool targeted = adapter.config.targets(module, projection.in_all_linear());
    require(present == targeted, stored.where(), ": ", kAdapterConfigFile, targeted ? " targets " : " does not target ",
            module, ", but the adapter ", present ? "has" : "lacks", " its tensor ", factor_name(module, 'A'), ".");
    if (present) require_adaptable(projection, stored.where());
    return present;
  };
  std::unordered_set<std::string> used;
  for (Parameter* factor : add_factors(model, adapter.config, trainable, chosen)) {
    load(*factor, stored);
    if (!trainable && factor->placement.held) factor->assign(stored.view(factor->name).to_float32());
    used.insert(factor->name);
  }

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
  require(!used.empty(), stored.where(), ": the adapter has no tensor for the layers in use.");
  if (!left_out.empty())
    log::warning("the adapter's tensors for layers that are not in use are left out: ", list_some(left_out), ".");
}

}  // namespace gloam
