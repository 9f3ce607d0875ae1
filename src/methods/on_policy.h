// GRPO and distillation: the model answers prompts, and learns from what rewards or a teacher make of its answers.
#pragma once

#include "methods/rewards.h"
#include "methods/server_sampler.h"
#include "methods/teacher.h"

namespace gloam {

class OnPolicy final : public Method {
 public:
  OnPolicy(const OnPolicySettings& settings, const Engine& engine, const MethodContext& context);

  Json identity() const override;
  uint64_t yardstick() const override { return rewards_.fingerprint(); }
  Experience gather(Engine& engine, const Dataset& dataset, std::span<const int64_t> examples, Moment moment) override;
  Lesson prepare(const Experience& experience, Scorer& scorer) const override;

  // Of one answer to each prompt, drawn with the same random numbers each time.
  Json evaluate(Scorer& scorer, const Dataset& dataset, Moment moment) override;

 private:
  Experience roll_out(Engine& engine, const Dataset& dataset, std::span<const int64_t> examples, Moment moment,
                      const Sampling& sampling, bool to_train_on);
  void tell_of(const Experience& experience, Moment moment);

  OnPolicySettings settings_;
  GoBetween go_between_;
  Rewards rewards_;
  std::optional<ServerSampler> server_;
  std::optional<Teacher> teacher_;
  int64_t idle_steps_ = 0;  // in a row
  bool told_of_cuts_ = false;
};

}  // namespace gloam
