#include "weights/whole_modules.h"

#include "weights/loading.h"

namespace gloam {
namespace {

constexpr const char* kEmbedding = "embed_tokens";
constexpr const char* kHead = "lm_head";
constexpr const char* kTieKey = "tie_word_embeddings";

// A tensor as transformers holds it in memory, where PEFT finds it.
struct Candidate {
  std::string path;
  Parameter* parameter;
  bool known;  // whether transformers is certain to have a tensor of this path and shape
};

std::string parent_of(const std::string& path) { return path.substr(0, path.rfind('.')); }

std::vector<Candidate> list_candidates(Model& model) {
  std::unordered_map<std::string, const Projection*> projections;  // by their modules in the checkpoint
  for (const Projection& projection : model.registry().projections) {
    if (!projection.is_tied()) projections.emplace(parent_of(projection.weight_name()), &projection);
  }
  std::vector<Candidate> candidates;
  for (Parameter& parameter : model.registry().parameters) {
    if (parameter.role == Role::kAdapter) continue;
    const std::string module = parent_of(parameter.name);
    if (parameter.routed) {  // transformers stacks them
      candidates.push_back({parent_of(parent_of(parameter.bank)), &parameter, false});
    } else if (const auto found = projections.find(module); found != projections.end()) {
      candidates.push_back({found->second->name() + parameter.name.substr(module.size()), &parameter, true});
    } else {
      candidates.push_back({parameter.name, &parameter, module.ends_with("norm") || module.ends_with(kEmbedding)});
    }
    if (parameter.tied && model.decoder().head.is_tied()) {
      candidates.push_back({concat(kHead, ".weight"), &parameter, true});
    }
  }
  return candidates;
}

// The outermost module around `path` that `is_named`.
template <typename Predicate>
std::optional<std::string> outermost(const std::string& path, const Predicate& is_named) {
  for (size_t dot = path.find('.'); dot != std::string::npos; dot = path.find('.', dot + 1)) {
    if (std::string module = path.substr(0, dot); is_named(module)) return module;
  }
  return std::nullopt;
}

// As --modules-to-save means its names, with no dot before them: "norm" is every norm.
std::optional<std::string> named_module(const std::string& path, const std::vector<std::string>& names) {
  return outermost(path, [&](const std::string& module) {
    return std::ranges::any_of(names, [&](const std::string& name) { return module.ends_with(name); });
  });
}

// PEFT's wrapper fails on a list, and on attention, which is called with keywords alone. A KDA layer's forget gate has
// tensors that the checkpoint keeps outside of it.
bool can_be_wrapped(const std::string& module) {
  return std::ranges::none_of(std::array{"model", "layers", "self_attn", "forget_gate"},
                              [&](const char* name) { return matches_target(module, name); });
}

bool names_head(const std::vector<std::string>& names) {
  return named_module(concat(kHead, ".weight"), names).has_value();
}

// PEFT ties the head to the embedding's copy only if that is named, and the head is not.
bool keeps_tie(const LoraConfig& adapter) {
  const std::vector<std::string>& names = adapter.whole_modules();
  const auto is_embedding = [](const std::string& name) { return matches_target(name, kEmbedding); };
  return adapter.config().flag("ensure_weight_tying", false) && std::ranges::any_of(names, is_embedding) &&
         !names_head(names);
}

}  // namespace

Config config_under(const LoraConfig& adapter, const Config& file_config) {
  const std::vector<std::string>& names = adapter.whole_modules();
  const auto is_embedding = [](const std::string& name) {
    return name.ends_with(kEmbedding) || std::string_view(kEmbedding).ends_with(name);
  };
  const bool copies_one = names_head(names) || std::ranges::any_of(names, is_embedding);
  if (!copies_one || keeps_tie(adapter) || !text_config(file_config).flag(kTieKey, false)) return file_config;
  return {with_untied_head(file_config.values()), file_config.where()};
}

Json with_untied_head(Json file_config) {
  file_config[kTieKey] = false;
  if (file_config.contains("text_config")) file_config["text_config"][kTieKey] = false;
  return file_config;
}

LoraConfig with_whole_modules(const LoraConfig& adapter, Model& model, const std::vector<std::string>& names) {
  if (names.empty()) return adapter;
  const std::vector<Candidate> candidates = list_candidates(model);
  std::set<std::string> modules;
  bool tied = false;
  for (const std::string& name : names) {
    bool matched = false;
    for (const Candidate& candidate : candidates) {
      if (candidate.parameter->role != Role::kModel || !named_module(candidate.path, {name})) continue;
      matched = true;
      tied = tied || candidate.parameter->tied;
      modules.insert(candidate.parameter->tied ? kEmbedding : named_module(candidate.path, names).value_or(""));
    }
    require<UsageError>(matched, "--modules-to-save ", name,
                        " matches no module that the language loss trains. It takes names such as lm_head, "
                        "embed_tokens, norm and mlp.gate.");
  }
  std::vector<std::string> taken(modules.begin(), modules.end());
  if (tied) taken.emplace_back(kHead);
  std::vector<std::string> targets = adapter.config().texts("target_modules");
  std::erase_if(targets,
                [&](const std::string& target) { return named_module(target + ".weight", taken).has_value(); });
  require<UsageError>(
      !targets.empty(),
      "--modules-to-save leaves no module for the adapter's factors. Use --tuner full with --train-only.");

  Json values = adapter.config().values();
  values["target_modules"] = targets;
  values["modules_to_save"] = modules;
  if (tied) values["ensure_weight_tying"] = true;
  return LoraConfig(Config(values, adapter.config().where()));
}

std::vector<WholeTensor> whole_tensors(Model& model, const LoraConfig& adapter) {
  if (adapter.whole_modules().empty()) return {};
  const bool tied = model.decoder().head.is_tied() && keeps_tie(adapter);
  const auto is_named = [&](const std::string& module) {
    return adapter.saves_whole(module) || (tied && module == kHead);
  };
  std::vector<WholeTensor> tensors;
  for (const auto& [path, parameter, known] : list_candidates(model)) {
    const std::optional<std::string> module = outermost(path, is_named);
    if (!module) continue;
    adapter.config().check(known && can_be_wrapped(*module), "modules_to_save takes in ", *module,
                           ", of which PEFT could not load a copy from gloam. Name the embedding, the head, norms, "
                           "routers or projections, or use --tuner full with --train-only.");
    tensors.push_back({concat(kPeftPrefix, path), parameter});
  }
  return tensors;
}

void load_whole_tensors(std::span<const WholeTensor> tensors, const Weights& stored) {
  for (const auto& [name, parameter] : tensors) load(*parameter, stored, name);
}

}  // namespace gloam
