// What a training run would need on a layout, worked out from the model's declarations. No tensor is made.
#pragma once

#include <span>

#include "data/dataset.h"
#include "formats/safetensors.h"
#include "model/model.h"
#include "optim/optimizer.h"
#include "plan/execution.h"
#include "plan/hardware.h"

namespace gloam {

struct Layout;
struct Estimate;

// The samples of a step.
struct Workload {
  int64_t samples;
  int64_t longest;
  int64_t typical;                    // the mean length
  std::optional<int64_t> attended{};  // that of the mean token's sample, if it is not the longest
  double labelled_share = 1;          // of the tokens

  // If the model draws them: the most answers that it holds at once, on all ranks together and on one replica.
  int64_t in_flight = 0;
  int64_t in_flight_on_replica = INT64_MAX;
  // Of a second model on the same ranks, whose weights are there all the time.
  std::function<Estimate(const Layout& layout)> teacher = nullptr;

  static Workload of(const Dataset& dataset, int64_t batch_size);
};

struct Hardware {
  Rates rates = usual_card().rates;
  double host_bytes = HUGE_VAL;  // of a machine
};

struct Layout {
  bool gpu;
  int64_t ranks;
  int64_t ranks_on_machine;
  MeshSettings mesh;
  ExecutionSettings execution;  // with recomputation settled, and on a GPU the size of a micro-batch

  int64_t stage_ranks() const { return ranks / mesh.pipeline; }
  int64_t data_ranks() const { return stage_ranks() / (mesh.tensor * mesh.context); }
};

// Bytes on the device of the fullest rank, at its fullest moment.
struct RankMemory {
  double frozen = 0;  // on a CPU these are mapped, and the kernel can drop them
  double trained = 0;
  double gradients = 0;
  double optimizer = 0;
  double activations = 0;
  double temporaries = 0;
  double program = 0;
  double scratch = 0;  // the part of the temporaries that neither the tokens nor their routing can enlarge

  double total() const { return frozen + trained + gradients + optimizer + activations + temporaries + program; }
};

// Bytes on the host of a machine whose ranks compute on GPUs.
struct HostMemory {
  double frozen = 0;  // mapped once for all its ranks. What does not fit is read from disk, twice a step.
  double activations = 0;
  double optimizer = 0;
  double program = 0;

  double total() const { return frozen + activations + optimizer + program; }
};

// Bytes that a rank sends in a step, those that it copies to or from its host, and those that its machine reads.
struct Traffic {
  double tensor = 0;
  double context = 0;
  double expert = 0;
  double pipeline = 0;
  double replicas = 0;
  double host = 0;
  double disk = 0;

  double between_ranks() const { return tensor + context + expert + pipeline + replicas; }
};

struct Estimate {
  RankMemory memory;
  HostMemory host;
  Traffic traffic;
  double micro_batches = 1;
  double seconds = 0;  // of a step's two passes and its update
  double spilled = 0;  // bytes of mapped weights for which the host has no room
};

class Estimator {
 public:
  // Some parameters, whole.
  struct Holding {
    double streamed = 0;  // bytes of frozen matrices, which --offload base leaves on the host
    double scales = 0;    // bytes of those of 4-bit matrices, which are streamed too, but never cut
    double resident = 0;  // bytes of other frozen tensors
    double trained = 0;   // elements
    double state = 0;     // elements of the optimizer's
  };

  // A unit's parameters by how they are placed.
  struct Unit {
    Holding whole, split, routed;
    double multiply_adds = 0;  // of a token with its matrices, routed experts aside
    // The elements that a GPU must round to bfloat16 for a matmul: of its largest such matrix, and of all experts.
    double largest_rounded = 0;
    double rounded_experts = 0;
    double factors = 0;  // the elements of its adapters, routed ones aside
    double routed_factors = 0;
  };

  // The model may be on any mesh, but must know what trains. `stored` has the types of its tensors.
  Estimator(const Model& model, std::span<const TensorInfo> stored, const OptimizerSettings& optimizer,
            Workload workload, const Hardware& hardware = {});

  // Whether the model can be cut so.
  bool admits(const MeshSettings& mesh) const;
  void require_possible(const MeshSettings& mesh) const;

  // For a step with the longest sample and otherwise typical ones.
  Estimate operator()(const Layout& layout) const { return over_stages(layout, std::nullopt); }
  // For a step that is long enough to fill a micro-batch of so many tokens, whatever size the layout has.
  Estimate with_full_micro_batch(const Layout& layout, int64_t tokens) const { return over_stages(layout, tokens); }

  // A run's choices go by this, so that they do not depend on the speed of its hardware.
  Estimator on_usual_hardware() const {
    Estimator usual = *this;
    usual.hardware_ = {};
    return usual;
  }

  const Workload& workload() const { return workload_; }
  int64_t trained_elements() const { return trained_elements_; }
  bool has_frozen_base() const { return units_[1].split.streamed > 0; }

 private:
  class Stage;

  Estimate over_stages(const Layout& layout, std::optional<int64_t> full_micro_batch) const;

  void add_disk(const Layout& layout, Estimate& estimate) const;

  // `states` is the number of tensors that the optimizer would keep for it.
  void add(const Parameter& parameter, const TensorInfo& stored, int64_t states);

  const Model* model_;
  Workload workload_;
  Hardware hardware_;
  int64_t hidden_size_;
  std::vector<Unit> units_;
  Holding tied_;  // of the first unit, which the last holds too
  int64_t trained_elements_ = 0;
  double frozen_bytes_ = 0;
  double dropout_bytes_ = 0;      // for a token, in the widest projection
  int64_t granules_ = INT64_MAX;  // the fewest pieces that tensor parallel can cut any tensor into
  int64_t experts_ = 1;
};

}  // namespace gloam
