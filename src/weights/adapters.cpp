#include "weights/adapters.h"

#include <unordered_set>

#include "base/log.h"
#include "formats/adapter_form.h"
#include "weights/architecture.h"
#include "weights/loading.h"
#include "weights/serving.h"
#include "weights/whole_modules.h"

namespace gloam {
namespace {

bool names_experts(const std::string& target) {
  return target.starts_with("experts.") || target.find(".experts.") != std::string::npos;
}

bool means(const std::string& target, const Model& model, const Projection& projection) {
  if (target == "served") return is_served(model, projection);
  if (target == "vllm") return projection.in_all_linear() && !why_vllm_ignores(projection);
  if (target == "all-linear") return projection.in_all_linear();
  if (target == "experts") return projection.is_routed();
  return matches_target(projection.name(), target) && projection.is_routed() == names_experts(target);
}

constexpr const char* kWhyNoIndexers = ". Indexers take no adapter: no gradient of the language loss reaches them.";

// The servers adapt no router, so a new adapter leaves them out. PEFT's "all-linear" takes them in.
bool takes_stored_factors(const Projection& projection) {
  return projection.can_adapt() || is_router(projection.name());
}

// PEFT's own "all-linear" also takes in the indexers and the vision tower. The loss of a text does not reach those
// there either, so their B is still zero.
bool is_inert(const Weights& stored, const std::string& module) {
  const std::string b = factor_name(module, 'B');
  return stored.find(b) != nullptr && !stored.view(b).values.any().item<bool>();
}

std::vector<std::string> short_names(const Model& model) {
  std::set<std::string> names{"all-linear", "served", "vllm"};
  for (const Projection& projection : model.registry().projections) {
    if (projection.can_adapt()) {
      names.insert(projection.is_routed() ? "experts" : split(projection.name(), '.').back());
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

// Whether the adapter has factors for the projection that are to be used. Its config must agree.
bool has_factors(const PeftAdapter& adapter, const Projection& projection) {
  const Weights& stored = adapter.factors;
  const std::string& module = projection.name();
  const bool present =
      stored.find(factor_name(module, 'A')) != nullptr || stored.find(factor_name(module, 'B')) != nullptr;
  if (!takes_stored_factors(projection)) {
    require(!present || is_inert(stored, module), stored.where(), " changes ", module, kWhyNoIndexers);
    return false;
  }
  // transformers has no module for a router or one expert, so target_modules may match those in vain.
  const bool in_a_stack = !adapter.config.one_by_one() && adapter.config.targets_stacked(module);
  if (!present && !projection.in_all_linear() && !in_a_stack && !adapter.config.targets_router(module)) return false;
  const bool targeted = adapter.config.targets(module, projection.in_all_linear());
  require(present == targeted, stored.where(), ": ", kAdapterConfigFile, targeted ? " targets " : " does not target ",
          module, ", but the adapter ", present ? "has" : "lacks", " its tensor ", factor_name(module, 'A'), ".");
  return present;
}

// The factors that change nothing, and that cannot learn here.
std::unordered_set<std::string> inert_factors(const Model& model, const PeftAdapter& adapter) {
  std::unordered_set<std::string> indexers;
  for (const Projection& projection : model.registry().projections) {
    if (!takes_stored_factors(projection)) indexers.insert(projection.name());
  }
  std::unordered_set<std::string> factors;
  std::vector<std::string> modules;
  for (const std::string& module : adapter.modules()) {
    const bool idle = indexers.contains(module) || model.registry().carries(module + ".weight");
    if (!idle || !is_inert(adapter.factors, module)) continue;
    modules.push_back(module);
    factors.insert({factor_name(module, 'A'), factor_name(module, 'B')});
  }
  if (!modules.empty()) {
    log::info("The adapter's factors for ", list_some(modules), " are zero and cannot learn, so they are left out.");
  }
  return factors;
}

void check_unused(const Model& model, const Weights& stored, const std::unordered_set<std::string>& used,
                  bool trainable) {
  std::vector<std::string> strangers;
  std::vector<std::string> idle;  // for the vision tower, the MTP block, or layers past --layers
  for (const TensorInfo& tensor : stored.list()) {
    if (used.contains(tensor.name)) continue;
    const bool carried =
        tensor.name.starts_with(kPeftPrefix) && model.registry().carries(tensor.name.substr(kPeftPrefix.size()));
    (carried ? idle : strangers).push_back(tensor.name);
  }
  require(strangers.empty(), stored.where(), ": the model in use has no place for ", list_some(strangers),
          ". Check that the adapter was made for this model.");
  if (idle.empty()) return;
  require(!trainable, stored.where(), ": this run would lose ", list_some(idle),
          ", which are for modules that it does not use. Give it the adapter's own --layers, or merge the adapter with "
          "`gloam export` and train a new one on the result.");
  log::info("The adapter's ", list_some(idle), " are for modules that the layers in use do not run on text.");
}

}  // namespace

std::vector<std::string> resolve_targets(const Model& model, const std::vector<std::string>& targets) {
  std::vector<std::string> modules;
  std::set<std::string> matched;
  for (const Projection& projection : model.registry().projections) {
    for (const std::string& target : targets) {
      if (!means(target, model, projection)) continue;
      require(projection.can_adapt(), "--target-modules names ", projection.name(),
              is_router(projection.name()) ? ". Routers take no new adapter, but train with --modules-to-save mlp.gate."
                                           : kWhyNoIndexers);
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
    if (projection.is_routed()) return config.targets_stacked(module) || config.lists(module);
    return takes_stored_factors(projection) && config.targets(module, projection.in_all_linear());
  });
}

void add_fresh_adapter(Model& model, const LoraConfig& config, uint64_t seed) {
  const auto chosen = [&](const Projection& projection) { return config.lists(projection.name()); };
  for (Parameter* factor : add_factors(model, config, /*trainable=*/true, chosen)) {
    if (factor->placement.held) factor->assign(factor->initial_values(seed));
  }
}

void add_stored_adapter(Model& model, const PeftAdapter& adapter, bool trainable) {
  const Weights& stored = adapter.factors;
  require_architecture(adapter.config.config(), model);
  std::unordered_set<std::string> used;
  const auto chosen = [&](const Projection& projection) { return has_factors(adapter, projection); };
  for (Parameter* factor : add_factors(model, adapter.config, trainable, chosen)) {
    load(*factor, stored, factor->name);
    if (!trainable && factor->placement.held) factor->assign(stored.view(factor->name).to_float32());
    used.insert(factor->name);
  }
  for (const WholeTensor& whole : whole_tensors(model, adapter.config)) used.insert(whole.name);
  const bool acts = !used.empty();
  used.merge(inert_factors(model, adapter));
  for (const auto& [name, table] : adapter.config.tables()) used.insert(name);  // which the base has taken
  check_unused(model, stored, used, trainable);
  require(acts, stored.where(), ": the adapter has no tensor for the layers in use.");

  if (trainable && !expert_stacks(adapter.config, adapted_modules(model)).empty() && !adapter.config.one_by_one()) {
    log::info("The adapter's stacked experts are trained and saved one by one, each projection with an A of its own.");
  }
}

void require_unit_columns(const Model& model, const PeftAdapter& adapter) {
  constexpr double kRoundingOfBfloat16 = 1.0 / 128;  // a whole step, since it is stochastic
  const Weights& stored = adapter.factors;
  for (const std::string& module : adapted_modules(model)) {
    const Tensor lengths = at::linalg_vector_norm(stored.view(factor_name(module, 'A')).to_float32(), 2, Shape{0});
    require<UsageError>((lengths - 1).abs().max().item<double>() <= kRoundingOfBfloat16 || is_inert(stored, module),
                        "--nora would change what ", stored.where(), " computes: it was trained without NoRA, so the ",
                        "columns of ", factor_name(module, 'A'), " are not of length 1. Leave --nora out, or merge ",
                        "the adapter with `gloam export` and train a new one on the result.");
  }
}

}  // namespace gloam
