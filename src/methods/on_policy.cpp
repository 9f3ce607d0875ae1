#include "methods/on_policy.h"

#include <bit>
#include <numeric>

#include "base/clock.h"
#include "base/log.h"
#include "base/random.h"
#include "methods/rollouts.h"
#include "methods/routing.h"

namespace gloam {
namespace {

constexpr double kLeastDivergence = 1e-5;  // beyond rounding

// Whether every sample of a step counts for something beside the objective.
bool observes_all_samples(const LossTerms& terms) {
  return terms.has_own_measures() || terms.has_router_losses() || terms.z_coefficient > 0 || terms.peak_logits ||
         terms.expert_loads;
}

// The samples of the groups that have a gradient. If none has, the first stands for them, so that the step is taken.
std::vector<int64_t> samples_that_teach(const Tensor& rewards) {
  const Tensor teaches = idle_groups(rewards).logical_not();
  if (!teaches.any().item<bool>()) teaches[0] = true;
  return to_vector(teaches.repeat_interleave(rewards.size(1)).nonzero());
}

}  // namespace

OnPolicy::OnPolicy(const OnPolicySettings& settings, const Engine& engine, const MethodContext& context)
    : Method({.updates_per_step = settings.updates_per_step,
              .may_be_idle = true,
              .measure = settings.teacher ? "teacher_kl" : "reward",
              .measure_rises = !settings.teacher}),
      settings_(settings),
      go_between_(context.world),
      rewards_(settings, engine.loaded().folders().text, context.text_options, go_between_) {
  require<UsageError>(!settings.replays_routing || engine.model().has_experts(),
                      "--routing-replay has nothing to act on: these layers have no experts.");
  settings_.sampling.stop_ids = rewards_.stop_ids();
  settings_.sampling.batch_size = settings.sampling.batch_size.value_or(OnPolicySettings::kUsualAnswersPerReplica *
                                                                        engine.model().mesh().slice_replicas.size());
  if (settings.sampler) server_.emplace(settings, engine, go_between_, context.scratch);
  if (settings.teacher) teacher_.emplace(settings, engine, go_between_);
}

Json OnPolicy::identity() const {
  return teacher_ ? Json{{"the weights or the config of the teacher", teacher_->fingerprint()}} : Json::object();
}

Experience OnPolicy::roll_out(Engine& engine, const Dataset& dataset, std::span<const int64_t> examples, Moment moment,
                              const Sampling& sampling, bool to_train_on) {
  const bool records_routing = to_train_on && settings_.replays_routing;
  const Moment finished{moment.step - (to_train_on ? 1 : 0), moment.steps};
  std::vector<Prompt> prompts;
  for (const int64_t example : examples) {
    const std::span<const int32_t> ids = dataset.sample(example).ids;
    prompts.push_back({{ids.begin(), ids.end()}, dataset.origin(example) + ": the prompt"});
  }
  RoutingRecorder routing(engine.model());
  const std::vector<Answer> answers =
      server_ ? server_->draw(engine, prompts, sampling)
              : engine.generate(prompts, sampling, {.observer = records_routing ? &routing : nullptr});
  const auto each = static_cast<size_t>(sampling.answers_per_prompt);
  std::vector<AnswerGroup> groups;
  groups.reserve(prompts.size());
  for (size_t index = 0; index < prompts.size(); ++index) {
    groups.push_back({examples[index], prompts[index], std::span(answers).subspan(index * each, each)});
  }

  Experience experience = experience_of(dataset, groups, rewards_.judge(dataset, groups, finished), moment);
  const Batch batch(experience.samples);
  const auto add_column = [&](const char* name, const Tensors& values) {
    for (size_t index = 0; index < values.size(); ++index) {
      experience.samples[index].columns.push_back({name, values[index]});
    }
  };
  if (server_) server_->check(engine, experience.samples, settings_.loss.temperature);
  if (records_routing) add_column(kExpertsColumn, routing.finish(batch, sampling.answers_per_prompt));
  if (teacher_) {
    const Tensor scores = teacher_->score(batch, settings_.loss.temperature);
    add_column(kTeacherColumn, scores.split_with_sizes(batch.lengths()));
    experience.metrics["teacher_kl"] =
        Labels(batch).of_tokens(batch.column(kSamplerColumn) - scores).mean().item<double>();
  }
  return experience;
}

Experience OnPolicy::gather(Engine& engine, const Dataset& dataset, std::span<const int64_t> examples, Moment moment) {
  Sampling sampling = settings_.sampling;
  sampling.seed = derive(derive(sampling.seed, "rollouts"), moment.step);
  const Stopwatch clock;
  Experience experience = roll_out(engine, dataset, examples, moment, sampling, /*to_train_on=*/true);
  experience.metrics["rollout_seconds"] = clock.seconds();
  tell_of(experience, moment);
  return experience;
}

// A run that learns nothing is reminded of that ever more rarely.
void OnPolicy::tell_of(const Experience& experience, Moment moment) {
  if (const double share = experience.metrics.at("cut_share"); share > 0 && !std::exchange(told_of_cuts_, true)) {
    log::warning("step ", moment.step, ": ", fixed(100 * share, 0), "% of the answers were cut by --max-new-tokens or ",
                 "the model's context. They count as they are, and metrics.jsonl has each step's cut_share.");
  }
  if (!experience.rewards.defined()) {
    if (std::abs(experience.metrics.at("teacher_kl").get<double>()) < kLeastDivergence) {
      log::warning_once("the teacher agrees with the model on every token, so there is nothing to learn from it.");
    }
    return;
  }
  if (experience.rewards.isnan().all().item<bool>()) {
    return log::warning_once("every reward of a step was None, so it has no gradient.");
  }
  const auto idle = experience.metrics.at("idle_groups").get<int64_t>();
  const int64_t groups = experience.rewards.size(0);
  idle_steps_ = idle == groups ? idle_steps_ + 1 : 0;
  if (std::has_single_bit(static_cast<uint64_t>(idle_steps_))) {
    log::warning("step ", moment.step, ": within every group the rewards are equal, so there is no gradient",
                 idle_steps_ > 1 ? concat(", for ", idle_steps_, " steps now") : "",
                 ". The task is too hard or too easy, or the reward does not read the answers: see report.html.");
  } else if (idle > 0 && idle < groups) {
    log::warning_once("some groups have equal rewards, and so no gradient. metrics.jsonl counts them as idle_groups.");
  }
}

Lesson OnPolicy::prepare(const Experience& experience, Scorer& scorer) const {
  const Batch all(experience.samples);
  const bool has_reference = settings_.loss.kl_coefficient > 0;
  std::vector<Sample> samples = experience.samples;
  Tensor advantages;
  if (experience.rewards.defined()) {
    advantages = advantages_of(experience.rewards, settings_.rewards.scaling).flatten();
  }
  if (advantages.defined() && !has_reference && !observes_all_samples(scorer.engine().loss_terms())) {
    const std::vector<int64_t> kept = samples_that_teach(experience.rewards);
    advantages = advantages.index_select(0, index_tensor(kept));
    samples.clear();
    for (const int64_t index : kept) samples.push_back(experience.samples[index]);
  }
  const Batch batch(std::move(samples));
  const Tensor reference =
      has_reference ? scorer.logprobs(batch, {.temperature = settings_.loss.temperature, .starting_values = true})
                    : Tensor();
  const PolicyLoss::Extent extent{std::ssize(all.samples()), all.labelled()};
  return {batch, std::make_unique<PolicyLoss>(settings_.loss, batch, extent, advantages, reference),
          settings_.replays_routing ? std::make_unique<RoutingReplayer>(batch) : nullptr};
}

Json OnPolicy::evaluate(Scorer& scorer, const Dataset& dataset, Moment moment) {
  Sampling sampling = settings_.sampling;
  sampling.seed = derive(sampling.seed, "evaluation");
  sampling.answers_per_prompt = 1;
  std::vector<int64_t> examples(dataset.examples());
  std::iota(examples.begin(), examples.end(), 0);
  return roll_out(scorer.engine(), dataset, examples, moment, sampling, /*to_train_on=*/false).metrics;
}

}  // namespace gloam
