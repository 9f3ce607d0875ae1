// The choices that trade time for memory.
#pragma once

#include "base/text.h"
#include "model/micro_batch.h"

namespace gloam {

// After kAuto, each keeps less than the one before. kPartial is kLayer, but keeps what attention gives. kNested is
// kLayer, but a layer's mixer is computed a third time, once its MLP has gone backward.
enum class Recompute : uint8_t { kAuto, kNone, kPartial, kLayer, kNested };

// What a run on a GPU keeps on the host.
struct Offload {
  bool base = false;         // frozen matrices
  bool activations = false;  // what recomputation starts from
  bool optimizer = false;    // its state

  // As --offload spells it.
  std::string names() const {
    std::vector<std::string> offloaded;
    if (base) offloaded.emplace_back("base");
    if (activations) offloaded.emplace_back("activations");
    if (optimizer) offloaded.emplace_back("optimizer");
    return join(offloaded, ",");
  }
};

// As --dtype spells it.
inline const char* dtype_name(at::ScalarType type) { return type == at::kFloat ? "float32" : "bfloat16"; }

// How a result is computed. Only `type` changes it by more than rounding.
struct ExecutionSettings {
  at::ScalarType type = at::kFloat;
  AttentionForm attention = AttentionForm::kAuto;
  ops::Kernels kernels = ops::Kernels::kFast;
  std::optional<int64_t> micro_batch_tokens{};  // see plan/micro_batch_size.h
  Recompute recompute = Recompute::kNone;
  Offload offload{};
  bool may_offload = false;   // if a run would not fit its GPUs otherwise: see plan/capacity.h
  bool keeps_scores = false;  // see ops::Savings. It is no option: plan/capacity.h sets it where there is room
};

}  // namespace gloam
