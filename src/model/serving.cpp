#include "model/serving.h"

#include <map>

#include "base/log.h"
#include "formats/peft.h"

namespace gloam {

std::optional<std::string_view> why_vllm_ignores(const Model& model, const Projection& projection) {
  const std::string& module = projection.name();
  if (matches_target(module, "kv_b_proj")) return "it attends with a copy of the base's matrix";
  if (module.find(".forget_gate.") != std::string::npos) return "it does not know PEFT's name for the module";
  if (module == "lm_head" && model.config().has("kv_lora_rank")) return "it adapts no head in this family";
  return std::nullopt;
}

void warn_about_serving(const Model& model) {
  std::map<std::string_view, std::set<std::string>> ignored;
  for (const Projection& projection : model.registry().projections) {
    if (!projection.adapted()) continue;
    if (const auto reason = why_vllm_ignores(model, projection)) {
      ignored[*reason].insert(split(projection.name(), '.').back());
    }
  }
  for (const auto& [reason, modules] : ignored) {
    log::warning("vLLM would not apply the adapter on ", join(modules, " and "), ": ", reason,
                 ". Merge it with `gloam export` before serving there, or train with --target-modules vllm.");
  }
}

}  // namespace gloam
