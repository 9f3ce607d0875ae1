// A model on its ranks. Training, evaluation, `verify`, `index-search` and generation are all clients of this class.
//
// Every rank makes the same calls with the same arguments, whole batches included, and gets the same results. A program
// should call ops::prepare_cpu first, and World::open_gpus to compute on GPUs.
#pragma once

#include "engine/executor.h"
#include "engine/sampling.h"
#include "objectives/objective.h"
#include "optim/optimizer.h"

namespace gloam {

struct EngineSettings {
  ModelSettings model;
  MeshSettings mesh;
  ExecutionSettings execution;
  TuningSettings tuning{};  // by default nothing trains
  OptimizerSettings optimizer{};
  double max_gradient_norm = 0;  // 0 turns clipping off
};

struct LogprobsOptions {
  Predict predict = Predict::kLabels;
  double temperature = 1;
  bool starting_values = false;  // computes with the weights of the input files, as a reference model would
  ChoiceObserver* observer = nullptr;
  bool with_dropout = false;  // as `backward` would draw it for this batch, before the next step
};

// Each is [the batch's rows], float32, and 0 in the rows that predict nothing.
struct Scores {
  Tensor logprobs;
  Tensor hits{};  // 1 where what the row predicts is the likeliest token
};

struct BackwardOptions {
  // Lets the gradients travel between ranks while the backward pass still runs. The result does not depend on it.
  bool last_before_step = false;
  bool one_at_a_time = false;  // finishes a micro-batch before the next, even if offloaded weights then travel for each
  ChoiceObserver* observer = nullptr;
};

struct StepMetrics {
  double gradient_norm;                    // before clipping
  std::optional<int64_t> clipped_heads{};  // under QK-Clip
};

// By the name of each tensor whose optimizer state is younger than the run: the updates that came before it.
using MissedUpdates = std::map<std::string, int64_t>;

// Counts of trained tensors, by what became of their optimizer state.
struct CarriedState {
  int64_t kept = 0;
  int64_t fresh = 0;
};

class Engine {
 public:
  // It sees a model whose shapes have been checked, and whose base takes no memory yet. It may refuse the model, and
  // returns the execution settings with recomputation, offloading and the size of a micro-batch settled. Without it,
  // kAuto is kLayer.
  using Settle = std::function<ExecutionSettings(const LoadedModel& declared)>;

  Engine(Folders folders, const EngineSettings& settings, World& world, const Settle& settle = nullptr);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine() = default;

  // [the batch's rows], float32, on the host: the log-probability of what each row predicts, or 0 if that is nothing.
  Tensor logprobs(const Batch& batch, const LogprobsOptions& options = {});

  // The same, with the hits.
  Scores score(const Batch& batch, const LogprobsOptions& options = {});

  // The labels' log-probabilities as above, and the losses and recalls of the indexers and the MTP block that train.
  BatchMetrics measure(const Batch& batch);

  // Adds the gradient of the objective, and of the auxiliary losses, to that of all calls since the last step.
  BatchMetrics backward(const Batch& batch, const Objective& objective, const BackwardOptions& options = {});

  // Of the gradient so far. Each trained parameter then has its part of it, summed over the ranks.
  double gradient_norm();
  void discard_gradients();

  // Clips the gradient, updates the weights, and discards the gradient. It refuses one that is not finite.
  StepMetrics step(double learning_rate);
  // The first step would do this. Doing it early makes the first backward pass as large as all later ones.
  void allocate_optimizer_state() { optimizer(); }
  int64_t updates() const { return updates_; }

  // Returns the first prompt's answers, then the second's, and so on.
  std::vector<Answer> generate(const std::vector<Prompt>& prompts, const Sampling& sampling,
                               const GenerationHooks& hooks = {});
  // The most tokens of an answer. It refuses a prompt that the model cannot take.
  int64_t room_after(const Prompt& prompt, const Sampling& sampling) const;

  // The batch's mean loss under each IndexShare pattern. Each shares the layers of the first, up to where they differ.
  std::vector<double> losses_under(std::span<const std::string> index_patterns, const Batch& batch);

  // Writes what trains, as a PEFT adapter or a Hugging Face checkpoint, into a folder that is new or empty.
  void save(const fs::path& folder, std::optional<at::ScalarType> type = std::nullopt);
  // The same in float32, with the optimizer's state under trainer/. Every tensor is whole, so any layout can load it.
  void save_state(const fs::path& folder);
  void load_state(const fs::path& folder, int64_t updates, MissedUpdates missed = {});
  // The same for a state that was saved when other tensors trained, or another optimizer. What it lacks starts afresh.
  CarriedState adopt_state(const fs::path& folder, int64_t updates, MissedUpdates missed);
  const MissedUpdates& missed_updates() const { return missed_updates_; }

  LoadedModel& loaded() { return loaded_; }
  const LoadedModel& loaded() const { return loaded_; }
  Model& model() { return loaded_.model(); }
  const Model& model() const { return loaded_.model(); }
  const ExecutionSettings& execution() const { return settings_.execution; }
  const LossTerms& loss_terms() const { return settings_.tuning.losses; }
  int64_t micro_batch_tokens() const;
  // For a caller whose batches differ so much that it settles these for each.
  void set_micro_batching(const ExecutionSettings& settled);

  // "in float32 on 2 ranks (data 2, zero 1) [1 thread, avx2]"
  std::string describe_execution() const;

  // The rest is for `verify`, which compares engines by changing one's values.
  void set_precision(at::ScalarType type) { settings_.execution.type = type; }
  // [layers in use, heads]: the largest since the last step, which QK-Clip goes by.
  const Tensor& peak_logits() const { return peak_logits_; }
  // Brings changes to the parameters' shards to all their replicas.
  void share_updates() { executor_.replicas().share_updates(); }

 private:
  ops::Backend backend() const { return {execution().kernels, execution().type}; }
  bool settle_execution(const LoadedModel& declared, const Settle& settle);  // returns whether the base is offloaded
  void require_tuner() const;
  Optimizer& optimizer();

  // How a backward pass is packed, and where its head gets the rows' weights: see Objective::weights.
  using Weigh = std::function<Tensor(const Tensor& logprobs, const Tensor& rows)>;
  struct Weighing {
    std::optional<Packing> packing{};  // nothing for the usual one
    Weigh weigh = nullptr;
    bool whole_micro_batch = false;   // `weigh` needs all of its targets at once, so the head runs twice
    double z_weight = 0;              // see ops::HeadTargets
    BatchMetrics* metrics = nullptr;  // for that loss
  };
  Weighing plan_weighing(const Batch& batch, const Objective& objective, const LogprobsOptions& scoring);

  // Runs the head on the batch's targets, whose log-probabilities it puts in their rows of `own`, and
  // so the hits, if those are defined.
  Work work_on(const Batch& batch, const LogprobsOptions& options, const LossTerms* terms, const Scores& own,
               const Weighing& weighing) const;
  Scores of_all_ranks(const Scores& own) const;
  void prepare_folder(const fs::path& folder);
  void restore_optimizer(const Weights& saved, int64_t updates, MissedUpdates missed);

  EngineSettings settings_;
  World& world_;
  Mesh mesh_;
  LoadedModel loaded_;
  Executor executor_;
  std::optional<Optimizer> optimizer_;  // from its first use
  int64_t updates_ = 0;
  MissedUpdates missed_updates_;

  // Since the last step.
  bool has_gradients_ = false;
  std::optional<double> gradient_norm_;
  Tensor peak_logits_;
  Tensor expert_loads_;
};

}  // namespace gloam
