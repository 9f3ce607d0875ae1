// What a checkpoint holds, and how far an adapter has moved it. Faults are reported, not refused.
#pragma once

#include <set>

#include "formats/peft.h"
#include "weights/inventory.h"

namespace gloam {

// Tensors that do one job: "routed experts".
struct ModelPart {
  std::string_view name;
  Totals totals{};
  int64_t parameters = 0;  // without the scales
  std::set<std::string> precisions{};
};

// In the order in which a token meets them, and without those that the model lacks.
std::vector<ModelPart> sort_into_parts(const Model& model, std::span<const TensorInfo> tensors);

// Those that one token's forward pass reads, counting only the experts that it is routed to.
int64_t active_parameters(const Model& model);

// Names of tensors.
struct TensorFindings {
  std::vector<std::string> missing;
  std::vector<std::string> misshapen;
  std::vector<std::string> unused;   // carried through
  std::vector<std::string> unknown;  // the config has no place for them
};

TensorFindings compare_with_files(const Model& model, const Weights& weights);

// Frobenius norms, squared so that they add up.
struct Change {
  double adapter = 0;  // of scale * B A
  double base = 0;     // of the weights that it is added to, if they are at hand

  void add(const Change& other) {
    adapter += other.adapter;
    base += other.base;
  }
};

struct ModuleChange {
  std::optional<int64_t> layer;
  std::string module;  // within the layer. The routed experts' projections of one kind count as one module.
  std::string rows;    // a band of the matrix, such as "key rows", or empty for all
  Change change;
};

struct AdapterFindings {
  std::vector<ModuleChange> changes;
  std::vector<std::string> whole;    // the tensors of its modules_to_save
  std::vector<std::string> unknown;  // tensors that belong to no module in use
};

// `base` may be null. Of it, only the adapted matrices are read.
AdapterFindings measure_adapter(Model& model, const PeftAdapter& adapter, const Weights* base);

}  // namespace gloam
