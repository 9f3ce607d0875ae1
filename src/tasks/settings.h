// What a command was asked to do, after its options have been read and checked.
#pragma once

#include "data/dataset.h"
#include "data/sample_order.h"
#include "model/model.h"
#include "ops/backend.h"
#include "optim/optimizer.h"
#include "optim/qk_clip.h"
#include "optim/schedule.h"
#include "objectives/loss_terms.h"
#include "run/profiler.h"

namespace gloam {

// Each is a folder or a hub id.
struct Sources {
  std::string model;
  std::optional<std::string> adapter;
};

enum class Tuner : uint8_t { kNone, kLora, kFull, kIndexer };

// When the columns of an adapter's A are scaled to length 1.
enum class Nora : uint8_t { kOff, kAtStart, kAlways };

// A stored adapter has its own values, which these may only confirm. Its dropout alone can be overridden.
struct TuningSettings {
  Tuner tuner = Tuner::kNone;
  std::optional<int64_t> rank{};
  std::optional<double> alpha{};
  std::vector<std::string> targets{};
  std::vector<std::string> whole_modules{};
  std::vector<std::string> train_only{};  // patterns: see base/name_pattern.h
  std::vector<std::string> freeze{};
  bool drop_dropout = false;
  uint64_t seed = 0;
  Nora nora = Nora::kOff;
  Objective objective{};
  std::optional<QkClipSettings> qk_clip{};
  double router_bias_rate = 0;

  // For a new adapter.
  int64_t new_rank() const { return rank.value_or(16); }
  double new_alpha() const { return alpha.value_or((nora == Nora::kOff ? 2 : 1) * static_cast<double>(new_rank())); }
  std::vector<std::string> new_targets() const {
    return targets.empty() ? std::vector<std::string>{"served"} : targets;
  }
};

// After kAuto, each keeps less than the one before. kPartial is kLayer, but keeps what attention gives. kNested is
// kLayer, but a layer's mixer is computed a third time, once its MLP has gone backward.
enum class Recompute : uint8_t { kAuto, kNone, kPartial, kLayer, kNested };

// What a run on a GPU keeps on the host.
struct Offload {
  bool base = false;         // frozen matrices
  bool activations = false;  // what recomputation starts from
  bool optimizer = false;    // its state
};

// As --dtype spells it.
inline const char* dtype_name(at::ScalarType type) { return type == at::kFloat ? "float32" : "bfloat16"; }

// How a result is computed. Only `type` changes it by more than rounding.
struct ExecutionSettings {
  at::ScalarType type;
  AttentionForm attention;
  ops::Kernels kernels;
  std::optional<int64_t> pass_tokens;  // see plan/micro_batch_size.h
  Recompute recompute = Recompute::kNone;
  Offload offload{};
};

// All that `eval` needs, and the start of what `train` does.
struct JobSettings {
  Sources sources;
  ModelSettings model;
  DataSettings data;
  MeshSettings mesh;
  ExecutionSettings execution;
};

struct TrainSettings {
  JobSettings job;
  TuningSettings tuning;
  OrderSettings order;
  OptimizerSettings optimizer;
  RateSchedule schedule;
  double max_gradient_norm;
  Json earlier_passes{};  // what the run that is being resumed recorded of its passes: see plan/micro_batch_size.h
};

enum class Existing : uint8_t { kRefuse, kResume, kOverwrite };

struct OutputSettings {
  fs::path folder;
  Existing existing;
  int64_t save_steps;
  std::optional<at::ScalarType> type;
  Json defining_options;  // those that a resumed run must repeat
  Json lasting_options;   // those that it keeps unless its command changes them
  ProfileSettings profile{};
};

}  // namespace gloam
