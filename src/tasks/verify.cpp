#include "tasks/verify.h"

#include <ATen/CPUGeneratorImpl.h>

#include <limits>

#include "base/log.h"
#include "base/random.h"
#include "methods/method.h"
#include "tasks/job.h"
#include "tasks/memory.h"
#include "tasks/recorded_choices.h"
#include "tasks/telling_step.h"

namespace gloam {
namespace {

constexpr double kAdapterNoise = 0.02;  // enough for A to get a gradient, and too little to unsettle a real model
constexpr double kLeastRate = 1e-3;     // so that updates stand clear of the weights' rounding
constexpr double kLastBit = std::numeric_limits<float>::epsilon();
// Far less than a step of bfloat16, but enough to turn some of its roundings, which then turn the rest.
constexpr double kNudgeForBfloat16 = 0x1p-11;

// A gradient may hang on a single sum that nearly cancels, as at LoRA rank 1 with few tokens. One draw of its noise is
// then a sixth of the next in one case of ten, so a narrow failure is given further draws. They leave the noise of a
// tensor of many sums as it was.
constexpr int kMostDraws = 8;
constexpr double kBeyondDoubt = 100;  // times the tolerance

// A regret is the worst of thousands of scores, and so lies far out in the tail of their noise. An indexer's
// score is a sum of signed terms, which may cancel. A router's comes through a sigmoid, which damps the noise.
constexpr double kIndexerRegretPerNoise = 30;
constexpr double kRouterRegretPerNoise = 10;

// A peak logit is one element, where the noise is that of a whole tensor.
constexpr double kTotalPerNoise = 3;

struct Totals {
  double loss = 0;
  Json metrics;
};

// What both runs are given.
struct Trial {
  const Method& method;
  Experience experience;
};

// What a step produced. The tensors are whole, and only on rank 0.
struct Outcome {
  Totals totals;
  RecordedPasses choices;
  Tensor peak_logits;
  double norm = 0;
  NamedTensors gradients;
  NamedTensors updated;
  std::vector<std::string> diverged;  // tensors whose replicas differ after the update
  bool recomputed = false;
};

// The same whole tensor on every layout.
Tensor noise_for(const Parameter& parameter, uint64_t seed) {
  return at::randn(parameter.shape, at::detail::createCPUGenerator(derive(seed, parameter.name)));
}

void make_adapters_nonzero(Model& model, uint64_t seed) {
  for (const Parameter* parameter : model.trained_parameters()) {
    if (parameter->factor != LoraFactor::kB) continue;
    parameter->shard.add_(parameter->placement.shard()
                              .cut(noise_for(*parameter, derive(seed, "adapter")))
                              .values.to(parameter->shard.device()),
                          kAdapterNoise);
  }
}

NamedTensors gather_trained(const Model& model, const std::function<Tensor(const Parameter&)>& part) {
  const Group& ranks = model.mesh().all;
  NamedTensors tensors;
  for (const Parameter& parameter : model.registry().parameters) {
    if (!parameter.trainable) continue;
    const Tensor whole = at::zeros(parameter.shape);
    if (parameter.placement.owns_shard()) parameter.placement.shard().cut(whole).values.copy_(part(parameter));
    ranks.start_all_reduce(whole).wait();
    if (ranks.rank() == 0) tensors.emplace(parameter.name, whole);
  }
  return tensors;
}

// Saving reads only the shards, so it would not show that the replicas compute with different weights.
std::vector<std::string> find_diverged_replicas(const Model& model) {
  const std::deque<Parameter>& parameters = model.registry().parameters;
  const Tensor flags = at::zeros({std::ssize(parameters)}, at::kLong);
  for (int64_t index = 0; index < flags.size(0); ++index) {
    const Parameter& parameter = parameters[index];
    if (!parameter.trainable || !parameter.placement.held) continue;
    const Tensor own = parameter.working.values.detach();
    if (!parameter.placement.replicas->all_reduce(own, Reduction::kMax).equal(own)) flags[index] = 1;
  }
  std::vector<std::string> names;
  for (const int64_t index : to_vector(model.mesh().all.all_reduce(flags).nonzero())) {
    names.push_back(parameters[index].name);
  }
  return names;
}

// Takes an optimizer step from the parameters' gradients, and returns their norm. In bfloat16, Muon would magnify the
// last bits in which two layouts differ.
double update(Engine& engine, const TrainSettings& settings) {
  const double norm = engine.gradient_norm();
  engine.set_precision(at::kFloat);
  if (std::isfinite(norm)) engine.step(std::max(settings.schedule.peak, kLeastRate));
  return norm;
}

// Leaves the parameters with this step's gradient alone.
Totals differentiate(const Trial& trial, StepObserver& observer, bool plainly) {
  observer.engine().discard_gradients();
  const Lesson lesson = trial.method.prepare(trial.experience, observer);
  const BatchMetrics metrics =
      observer.backward(lesson.batch, *lesson.objective,
                        {.last_before_step = true, .one_at_a_time = plainly, .observer = lesson.routing.get()});
  if (!plainly && std::isfinite(metrics.loss())) lesson.objective->review(metrics.logprobs());
  return {metrics.loss(), metrics.metrics()};
}

Outcome run_as_asked(Engine& engine, const TrainSettings& settings, const Trial& trial) {
  const Model& model = engine.model();
  StepRecorder recorder(engine);
  Outcome outcome;
  outcome.totals = differentiate(trial, recorder, /*plainly=*/false);
  outcome.choices = recorder.passes();
  outcome.recomputed = engine.execution().recompute != Recompute::kNone;
  outcome.peak_logits = engine.peak_logits();
  outcome.gradients = gather_trained(model, &Parameter::shard_gradient);
  outcome.norm = update(engine, settings);
  outcome.updated = gather_trained(model, &Parameter::shard);
  outcome.diverged = find_diverged_replicas(model);
  return outcome;
}

// A loss is a difference of terms as large as the logarithm of the number of choices, and is only as exact as they
// are. A fresh indexer's is next to nothing, since it and the attention that it imitates are both nearly uniform.
std::vector<Finding> compare_totals(const Model& model, const Batch& batch, const LossTerms& losses,
                                    const Totals& found, const Totals& right) {
  const auto rounding = [](int64_t choices) { return 2 * kLastBit * std::log(static_cast<double>(choices)); };
  const double of_language = rounding(model.config().size("vocab_size"));
  double of_indexers = 0;
  for (int64_t layer = 0; layer < model.layers_in_use(); ++layer) {
    if (model.layer(layer).mixer().selector() != Selector::kOwnIndexer) continue;
    of_indexers += rounding(std::ranges::max(batch.lengths()));
  }
  std::vector<Finding> findings{
      compare_numbers("loss", found.loss, right.loss, losses.language ? of_language : of_indexers)};
  for (const auto& [key, allowed] :
       {std::pair("indexer_loss", of_indexers), std::pair("mtp_loss", of_language), std::pair("balance_loss", 0.0),
        std::pair("router_z_loss", 0.0), std::pair("z_loss", 0.0), std::pair("max_attention_logit", 0.0),
        std::pair("max_expert_load", 0.0)}) {
    if (right.metrics.contains(key)) {
      findings.push_back(compare_numbers(key, found.metrics.at(key), right.metrics[key], allowed));
    }
  }
  return findings;
}

// The trained tensors and the frozen vectors, as they were at first.
using Start = std::vector<std::pair<Parameter*, Tensor>>;

Start start_of(Model& model, const NamedTensors& trained) {
  Start start;
  for (Parameter& parameter : model.registry().parameters) {
    if (parameter.trainable) {
      start.emplace_back(&parameter, trained.at(parameter.name));
    } else if (parameter.shape.size() == 1) {
      start.emplace_back(&parameter, parameter.working.to_float32().cpu());
    }
  }
  return start;
}

// The norms' gains are among the vectors, so every activation is rounded anew, however little of the model trains.
void nudge(const Start& start, double size, uint64_t seed) {
  for (const auto& [parameter, values] : start) {
    const Tensor nudged = values * (1 + size * noise_for(*parameter, seed));
    if (parameter->trainable) {
      parameter->shard.copy_(nudged);
    } else {
      parameter->working = nudged.to(parameter->working.values.device());
    }
  }
}

bool is_in_doubt(const Verification& result) {
  bool narrow = false;
  for (const std::vector<Finding>* findings : {&result.gradients, &result.totals}) {
    for (const Finding& finding : *findings) {
      if (!finding.wrong()) continue;
      if (!(finding.error < kBeyondDoubt * finding.tolerance) || finding.dead) return false;
      narrow = true;
    }
  }
  return narrow;
}

double median_noise(const std::vector<Finding>& findings) {
  std::vector<double> noises;
  for (const Finding& finding : findings) {
    if (finding.noise > 0) noises.push_back(finding.noise);
  }
  std::ranges::sort(noises);
  return noises.empty() ? 0 : noises[noises.size() / 2];
}

std::vector<Finding> judge_choices(const RecordedChoices& choices, size_t layers, const std::vector<double>& regrets,
                                   double noise) {
  std::vector<Finding> findings;
  for (size_t layer = 0; layer < choices.size(); ++layer) {
    if (!choices[layer].selection.defined() && !choices[layer].experts.defined()) continue;
    const double margin = choices[layer].selection.defined() ? kIndexerRegretPerNoise : kRouterRegretPerNoise;
    findings.push_back({.name = layer <= layers ? concat("the top-k choices of layer ", layer)
                                                : concat("the top-k choices of MTP step ", layer - layers + 1),
                        .kind = "top-k choices",
                        .error = regrets[layer],
                        .noise = noise,
                        .tolerance = std::clamp(margin * noise, 1e-3, 1.0),
                        .symptom = "not the best of their scores"});
  }
  return findings;
}

std::vector<std::string> list_unexercised(const Model& model, const TrainSettings& settings, const Batch& batch,
                                          const RecordedChoices& choices, const NamedTensors& gradients) {
  std::vector<std::string> gaps;
  const std::optional<std::string>& pattern = settings.job.model.index_pattern;
  const bool covers_all = pattern && std::ssize(*pattern) == model.config().size("num_hidden_layers");
  const Model whole(model.file_config(), {std::nullopt, covers_all ? pattern : std::nullopt}, model.mesh());
  std::set<std::string> seen;
  for (const DecoderLayer& layer : model.decoder().layers) seen.insert({layer.mixer().kind(), layer.mlp().kind()});
  for (int64_t index = model.layers(); index < whole.layers(); ++index) {
    const DecoderLayer& layer = whole.decoder().layers[index];
    for (const std::string& kind : {layer.mixer().kind(), layer.mlp().kind()}) {
      if (seen.insert(kind).second) gaps.push_back(concat(kind, ", which first comes with --layers ", index + 1));
    }
  }
  if (!model.index_pattern().empty() && !settings.job.model.dense &&
      std::ranges::none_of(choices, [](const Choices& record) { return record.selection.defined(); })) {
    gaps.push_back(concat("the selection of keys: the step's longest sample has ", std::ranges::max(batch.lengths()),
                          " tokens, and index_topk is ", model.config().size("index_topk")));
  }
  const auto idle = std::ranges::count_if(model.registry().parameters, [&](const Parameter& parameter) {
    return parameter.trainable && parameter.routed && !gradients.at(parameter.name).any().item<bool>();
  });
  if (idle > 0) gaps.push_back(concat(counted(idle, "tensor"), " of experts that no labelled token passed through"));
  return gaps;
}

Engine plain_engine(const Folders& folders, const TrainSettings& settings, const Batch& batch, World& alone) {
  EngineSettings plainly = settings.engine();
  plainly.mesh = {};
  plainly.execution = {at::kFloat, AttentionForm::kExpanded, ops::Kernels::kReference, 1};
  plainly.execution.offload.base = settings.job.execution.offload.base;
  plainly.execution.offload.optimizer = settings.job.execution.offload.optimizer;
  return Engine(folders, plainly, alone, [&](const LoadedModel& declared) {
    ExecutionSettings execution = plainly.execution;
    if (!has_room_for_activations(plainly, declared, std::ranges::max(batch.lengths()))) {
      execution.recompute = Recompute::kLayer;
    }
    return execution;
  });
}

Verification compare_with_plain(const Folders& folders, const TrainSettings& settings, const Trial& trial,
                                const Outcome& asked) {
  const Batch batch(trial.experience.samples);
  const RecordedChoices& choices = asked.choices.back();
  World alone;
  Engine engine = plain_engine(folders, settings, batch, alone);
  const bool recomputes = engine.execution().recompute != Recompute::kNone;
  log::info("The same step plainly, twice", recomputes ? ", but with recomputation for want of memory" : "");
  Model& model = engine.model();
  const std::vector<Parameter*> trained = model.trained_parameters();
  make_adapters_nonzero(model, settings.tuning.seed);
  const NamedTensors before = gather_trained(model, &Parameter::shard);

  Verification result;
  result.loss = asked.totals.loss;
  StepReplayer audit(engine, asked.choices);
  const LossTerms& losses = settings.tuning.losses;
  const Totals plain = differentiate(trial, audit, /*plainly=*/true);
  result.plain_loss = plain.loss;
  const NamedTensors right = gather_trained(model, &Parameter::shard_gradient);

  for (const Parameter* parameter : trained) parameter->shard_gradient().copy_(asked.gradients.at(parameter->name));
  if (asked.peak_logits.defined()) engine.peak_logits().copy_(asked.peak_logits);
  const double norm = update(engine, settings);
  result.updates = compare_updates(before, asked.updated, gather_trained(model, &Parameter::shard));
  for (Finding& finding : result.updates) {
    if (std::ranges::count(asked.diverged, finding.name) == 0) continue;
    finding.error = std::numeric_limits<double>::infinity();
    finding.symptom = "differs between its replicas";
  }

  const Coverage coverage(model, batch);
  const auto against_right = [&](const NamedTensors& gradients) {
    return compare_gradients({trained.begin(), trained.end()}, gradients, right, coverage);
  };
  result.gradients = against_right(asked.gradients);
  result.totals = compare_totals(model, batch, losses, asked.totals, plain);
  const Start start = start_of(model, before);
  engine.set_precision(settings.job.execution.type);
  double noise = 0;
  for (int draw = 0; draw == 0 || (draw < kMostDraws && is_in_doubt(result)); ++draw) {
    if (draw > 0) log::info("Once more, to see whether rounding explains a difference");
    nudge(start, settings.job.execution.type == at::kFloat ? kLastBit : kNudgeForBfloat16,
          derive(derive(settings.tuning.seed, "rounding"), draw));
    StepReplayer replay(engine, asked.choices);
    const Totals noisy = differentiate(trial, replay, /*plainly=*/true);
    allow_for_noise(result.gradients, against_right(gather_trained(model, &Parameter::shard_gradient)));
    allow_for_noise(result.totals, compare_totals(model, batch, losses, noisy, plain));
    noise = median_noise(result.gradients);
    // The loss is a mean of many terms, none of which is noisier than a gradient.
    for (Finding& total : result.totals) {
      total.tolerance = std::max(total.tolerance, (total.name == "loss" ? 1 : kTotalPerNoise) * noise);
    }
  }
  result.totals.insert(result.totals.begin() + 1, compare_numbers("gradient norm", asked.norm, norm));
  result.choices = judge_choices(choices, model.layers(), audit.regrets(), noise);
  result.not_exercised = list_unexercised(model, settings, batch, choices, right);
  std::vector<std::string> untaught;
  for (const Finding& finding : result.gradients) {
    if (finding.untaught) untaught.push_back(finding.name);
  }
  if (!untaught.empty()) {
    result.not_exercised.push_back("what these samples are too short to teach: " + list_some(untaught));
  }
  if (recomputes && asked.recomputed) {
    result.not_exercised.emplace_back("recomputation, which the plain step needed too. Use fewer --layers to try it");
  }
  return result;
}

// Leaves the job unloaded. Only rank 0 adds to `results`.
void verify_step(Job& job, const TrainSettings& settings, Method& method, World& world,
                 std::vector<Verification>& results) {
  Engine& engine = job.engine();
  make_adapters_nonzero(engine.model(), settings.tuning.seed);
  engine.share_updates();
  const Trial trial{method, first_telling_experience(job, settings, method)};
  const std::string set_up = engine.describe_execution();
  log::info("One step of ", counted(Batch(trial.experience.samples).tokens(), "token"), " on the layout as asked, ",
            set_up);
  const Outcome asked = run_as_asked(engine, settings, trial);
  TrainSettings as_run = settings;
  as_run.job.execution.offload = engine.execution().offload;

  const Folders folders = engine.loaded().folders();
  job.unload();
  if (world.leads()) results.emplace_back(compare_with_plain(folders, as_run, trial, asked)).set_up = set_up;
  world.meet();
}

// A server plays no part in a gradient, and `verify --server` proves it.
MethodSettings with_own_sampler(MethodSettings method) {
  if (auto* sampled = std::get_if<OnPolicySettings>(&method); sampled != nullptr && sampled->sampler) {
    log::info("This step's answers are gloam's own. `gloam verify --server ", *sampled->sampler,
              "` proves the sampler.");
    sampled->sampler.reset();
  }
  return method;
}

}  // namespace

std::vector<Verification> verify(const TrainSettings& settings, World& world) {
  Job job(settings, world);
  const std::unique_ptr<Method> method =
      make_method(with_own_sampler(settings.job.method), job.engine(), {world, settings.job.data.text_options, {}});
  const Folders folders = job.engine().loaded().folders();
  std::vector<Verification> results;
  verify_step(job, settings, *method, world, results);
  if (settings.job.execution.type == at::kFloat) return results;

  TrainSettings exact = settings;
  exact.job.execution.type = at::kFloat;
  job.reload(folders, exact);
  verify_step(job, exact, *method, world, results);
  return results;
}

}  // namespace gloam
