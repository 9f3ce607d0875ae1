#include "tasks/memory.h"

#include "base/log.h"
#include "base/machine.h"
#include "device/gpu.h"
#include "methods/teacher.h"
#include "plan/layout_search.h"
#include "plan/micro_batch_size.h"
#include "weights/inventory.h"

namespace gloam {
namespace {

// An estimate is good to some tens of percent, and a host may have swap.
constexpr double kHopelessShortage = 2;

// What is free, and what an estimate counts that has been taken already: the program itself, and an adapter.
Capacity capacity_at_hand(const Model& model, const Estimate& estimate, int64_t ranks_on_machine) {
  double taken = estimate.memory.program;
  for (const Parameter& parameter : model.registry().parameters) {
    if (!parameter.shard.defined()) continue;
    taken += static_cast<double>(std::max(parameter.working.values.nbytes(), parameter.shard.nbytes()));
  }
  const auto host = static_cast<double>(available_memory_bytes());
  if (gpu() == nullptr) return {taken + host / static_cast<double>(ranks_on_machine), std::nullopt};
  return {taken + static_cast<double>(gpu()->module().free_bytes()), host + estimate.host.program};
}

// The whole memory of the run's smallest card, and of its smallest host. Ranks that share a card have equal parts.
Capacity capacity_of_cards(const World& world) {
  const GpuModule::Facts& card = gpu()->facts();
  const int64_t sharers = std::ranges::count(world.all().all_gather(card.uuid), card.uuid);
  const Tensor own = index_tensor({-card.memory_bytes / sharers, -total_memory_bytes()});
  const std::vector<int64_t> least = to_vector(world.all().all_reduce(own, Reduction::kMax));
  return {-static_cast<double>(least[0]), -static_cast<double>(least[1])};
}

void tell_of_offloading(const Layout& asked, const Layout& layout, const Estimate& estimate) {
  if (const std::string names = layout.execution.offload.names(); asked.execution.may_offload && !names.empty()) {
    log::info("The run would not fit its GPUs, and so takes --offload ", names, ". `gloam plan` compares the layouts.");
  }
  if (const auto host = static_cast<double>(total_memory_bytes()); estimate.host.frozen > host) {
    log::warning("the offloaded weights take ", human_bytes(estimate.host.frozen), ", and this machine has ",
                 human_bytes(host), ". So every pass reads the rest from the disk.");
  }
}

ExecutionSettings agreed_for_training(const Estimator& estimator, const Layout& layout, const Capacity& at_hand,
                                      const World& world) {
  ExecutionSettings settled = settled_for_training(estimator, layout, layout.gpu ? capacity_of_cards(world) : at_hand);
  const Tensor own = index_tensor({static_cast<int64_t>(settled.recompute)});
  settled.recompute = static_cast<Recompute>(world.all().all_reduce(own, Reduction::kMax).item<int64_t>());
  settled.keeps_scores &= settled.recompute == Recompute::kNone;
  return settled;
}

// What keeps a step's samples in order, and their log-probabilities, is on every rank, beside all that is estimated.
void require_room_for_batch(const Workload& workload, int64_t ranks_on_machine) {
  constexpr int64_t kBytesOfASample = sizeof(Sample) + 4 * sizeof(int64_t);
  const double needed = static_cast<double>(workload.samples * ranks_on_machine) *
                        static_cast<double>(kBytesOfASample + workload.typical * int64_t{sizeof(float)});
  require<UsageError>(
      needed <= static_cast<double>(available_memory_bytes()), "a step of ", counted(workload.samples, "sample"),
      " needs ", human_bytes(needed),
      " only to list its tokens, which is more than this machine has. Lower --batch-size or --batch-tokens.");
}

std::string what_to_lower(const RankMemory& memory, const TuningSettings& tuning) {
  if (memory.activations + memory.temporaries > memory.trained + memory.gradients + memory.optimizer) {
    return "Lower --micro-batch-tokens or --max-length";
  }
  return tuning.tuner == Tuner::kLora ? "Lower --lora-rank" : "Train fewer tensors, as with --tuner lora";
}

// A sentence with the options under which the same ranks would hold the run, or nothing.
std::string what_would_fit(const Estimator& estimator, const Layout& asked, const Capacity& at_hand) {
  constexpr Freedom kOnThisMesh{.tensor = false,
                                .context = false,
                                .pipeline = false,
                                .expert = false,
                                .zero = true,
                                .recompute = true,
                                .offload = true};
  const SearchResult found = search_layouts(estimator, asked, kOnThisMesh, at_hand);
  return found.fitting.empty() ? "" : concat("It would fit with ", layout_flags(found.fitting.front().layout), ". ");
}

// As its family is published, since only its config is at hand.
class DeclaredTeacher {
 public:
  explicit DeclaredTeacher(const Config& config)
      : model_(config, {}, alone_), estimator_(model_, published_tensors(config, {}), {}, {1, 1, 1}) {}

  Estimate beside(Layout of_student) const {
    of_student.mesh = Teacher::mesh_for(model_, of_student.mesh);
    return estimator_.admits(of_student.mesh) ? estimator_(of_student) : Estimate();  // loading it will refuse that
  }

 private:
  Mesh alone_;
  Model model_;
  Estimator estimator_;
};

}  // namespace

Workload workload_of(const Dataset& dataset, const OrderSettings& order) {
  constexpr int64_t kAlwaysAllowed = 65536;
  constexpr int64_t kMostRounds = 16;
  if (!order.batch_tokens.empty()) {
    Workload workload = Workload::of(dataset, 1);
    workload.samples = order.examples_in_step(workload.typical * dataset.samples_per_example());
    return workload;
  }
  require<UsageError>(order.batch_size <= std::max(kAlwaysAllowed, kMostRounds * dataset.examples()), "--batch-size ",
                      order.batch_size, " is far more than the ",
                      counted(dataset.examples(), noun_of(dataset.example())),
                      " of the data. It counts the samples of one step, and not their tokens, as --batch-tokens does.");
  return Workload::of(dataset, order.batch_size);
}

Workload under_method(Workload examples, const JobSettings& settings, World& world) {
  Workload step = std::move(examples);
  if (settings.data.example == Example::kPair) step.samples *= 2;
  const auto* sampled = std::get_if<OnPolicySettings>(&settings.method);
  if (sampled == nullptr) return step;
  const Sampling& sampling = sampled->sampling;
  step.samples *= sampling.answers_per_prompt;
  step.longest += sampling.max_new_tokens.value_or(0);
  step.typical += sampling.max_new_tokens.value_or(0);
  step.attended.reset();
  if (!sampled->sampler) step.in_flight = std::min(step.samples, sampling.batch_size.value_or(step.samples));
  if (!sampling.batch_size) step.in_flight_on_replica = OnPolicySettings::kUsualAnswersPerReplica;
  if (sampled->teacher && !is_url(*sampled->teacher)) {
    TextWorker worker;
    const auto teacher = std::make_shared<DeclaredTeacher>(Teacher::find_config(*sampled->teacher, worker, world));
    step.teacher = [teacher](const Layout& layout) { return teacher->beside(layout); };
  }
  return step;
}

Layout layout_of(const MeshSettings& mesh, const ExecutionSettings& execution, const World& world) {
  return {gpu() != nullptr, world.size(), world.ranks_on_machine(), mesh, execution};
}

ExecutionSettings fit_to_memory(const TrainSettings& settings, const LoadedModel& declared, const Dataset& dataset,
                                World& world) {
  const Estimator estimator(declared.model(), declared.weights().list(), settings.optimizer,
                            under_method(workload_of(dataset, settings.order), settings.job, world));
  require_room_for_batch(estimator.workload(), world.ranks_on_machine());
  Layout layout = layout_of(settings.job.mesh, settings.job.execution, world);
  keep_recorded_micro_batch_size(layout, settings.earlier_micro_batches);
  world.meet();  // what the text worker and the other ranks take is then known
  const Capacity at_hand = capacity_at_hand(declared.model(), estimator(layout), layout.ranks_on_machine);
  const Layout asked = layout;
  layout.execution = agreed_for_training(estimator, layout, at_hand, world);

  const Estimate estimate = estimator(layout);
  tell_of_offloading(asked, layout, estimate);
  if (const std::optional<Shortage> shortage = at_hand.shortage(layout, estimate)) {
    const std::string figures = concat(
        shortage->place, " needs about ", human_bytes(shortage->needed), ", and has ", human_bytes(shortage->at_hand),
        ". ", what_would_fit(estimator, asked, at_hand), what_to_lower(estimate.memory, settings.tuning),
        ", or see `gloam plan`, which with the same options lists the layouts that fit.");
    require(shortage->needed < kHopelessShortage * shortage->at_hand, "this run would run out of memory: ", figures);
    log::warning("this run is likely to run out of memory: ", figures);
  }
  return layout.execution;
}

ExecutionSettings fit_weights(const EngineSettings& settings, const LoadedModel& declared, World& world) {
  const Layout asked = layout_of(settings.mesh, settings.execution, world);
  if (!asked.gpu || !asked.execution.may_offload) return asked.execution;
  const Estimator estimator(declared.model(), declared.weights().list(), settings.optimizer, {1, 1, 1});
  Layout layout = asked;
  layout.execution = settled_for_training(estimator, asked, capacity_of_cards(world));
  tell_of_offloading(asked, layout, estimator(layout));
  ExecutionSettings fitted = asked.execution;
  fitted.offload = layout.execution.offload;
  return fitted;
}

ExecutionSettings fit_to_memory(const JobSettings& settings, const LoadedModel& declared, const Dataset& dataset,
                                World& world) {
  Layout layout = layout_of(settings.mesh, fit_weights(settings.engine(), declared, world), world);
  if (!layout.gpu || layout.execution.micro_batch_tokens) return layout.execution;
  const Estimator estimator(declared.model(), declared.weights().list(), {}, Workload::of(dataset, 1));
  const int64_t tokens = scoring_micro_batch_tokens(estimator, layout, capacity_of_cards(world));
  log::info("Scoring in ", dtype_name(layout.execution.type), ", in micro-batches of up to ", counted(tokens, "token"),
            ".");
  layout.execution.micro_batch_tokens = tokens;
  return layout.execution;
}

ExecutionSettings fit_to_batch(const EngineSettings& settings, const LoadedModel& loaded, const Batch& batch,
                               bool trains, World& world) {
  Layout layout = layout_of(settings.mesh, settings.execution, world);
  layout.execution.may_offload = false;
  if (!trains && (!layout.gpu || layout.execution.micro_batch_tokens)) return layout.execution;
  const int64_t samples = std::ssize(batch.samples());
  const Estimator estimator(loaded.model(), loaded.weights().list(), settings.optimizer,
                            {samples, std::ranges::max(batch.lengths()), ceil_div(batch.tokens(), samples)});
  if (!trains) {
    layout.execution.micro_batch_tokens = scoring_micro_batch_tokens(estimator, layout, capacity_of_cards(world));
    return layout.execution;
  }
  const Capacity at_hand = capacity_at_hand(loaded.model(), estimator(layout), layout.ranks_on_machine);
  return agreed_for_training(estimator, layout, at_hand, world);
}

bool has_room_for_activations(const EngineSettings& settings, const LoadedModel& declared, int64_t tokens) {
  const Model& model = declared.model();
  ExecutionSettings execution = settings.execution;
  execution.recompute = Recompute::kAuto;
  execution.may_offload = false;
  const Estimator estimator(model, declared.weights().list(), settings.optimizer, Workload{1, tokens, tokens});
  const Layout layout{gpu() != nullptr, 1, 1, model.mesh().settings, execution};
  const Capacity at_hand = capacity_at_hand(model, estimator(layout), 1);
  return settled_for_training(estimator, layout, at_hand).recompute == Recompute::kNone;
}

}  // namespace gloam
