// DPO and its relatives, and KTO. The reference is the engine's own model with its starting values.
#pragma once

#include "methods/method.h"

namespace gloam {

class Preferences final : public Method {
 public:
  explicit Preferences(const PreferenceSettings& settings)
      : Method({.has_reference = settings.has_reference(), .may_be_idle = true}), settings_(settings) {}

  Experience gather(Engine& engine, const Dataset& dataset, std::span<const int64_t> examples, Moment moment) override;
  Lesson prepare(const Experience& experience, Scorer& scorer) const override;

  // The set counts as one step.
  Json evaluate(Scorer& scorer, const Dataset& dataset, Moment moment) override;

 private:
  PreferenceSettings settings_;
};

}  // namespace gloam
