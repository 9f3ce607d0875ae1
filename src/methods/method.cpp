#include "methods/method.h"

#include "methods/held_out_metrics.h"
#include "methods/on_policy.h"
#include "methods/preferences.h"
#include "objectives/sft.h"

namespace gloam {
namespace {

class Supervised final : public Method {
 public:
  Supervised() : Method({}) {}

  Experience gather(Engine& /*engine*/, const Dataset& dataset, std::span<const int64_t> examples,
                    Moment /*moment*/) override {
    return {dataset.samples_of(examples)};
  }

  Lesson prepare(const Experience& experience, Scorer& /*scorer*/) const override {
    const Batch batch(experience.samples);
    return {batch, std::make_unique<Sft>(batch)};
  }

  Json evaluate(Scorer& scorer, const Dataset& dataset, Moment /*moment*/) override {
    return held_out_metrics(dataset, scorer.engine());
  }
};

}  // namespace

std::unique_ptr<Method> make_method(const MethodSettings& settings, const Engine& engine,
                                    const MethodContext& context) {
  if (const auto* own = std::get_if<PreferenceSettings>(&settings)) return std::make_unique<Preferences>(*own);
  if (const auto* own = std::get_if<OnPolicySettings>(&settings)) {
    return std::make_unique<OnPolicy>(*own, engine, context);
  }
  return std::make_unique<Supervised>();
}

}  // namespace gloam
