// Writing a checkpoint folder without training: a new model, or an existing one with an adapter merged in.
#pragma once

#include "model/model.h"
#include "weights/conversion.h"
#include "weights/sources.h"

namespace gloam {

struct ExportSettings {
  fs::path folder;
  bool overwrite;
  std::optional<at::ScalarType> type;
  int64_t most_shard_bytes;
  std::optional<NewIndexers> new_indexers{};  // which make the model a glm_moe_dsa one
  std::optional<std::string> four_bits{};     // instead of `type`: nvfp4 or int4
  std::vector<fs::path> averaged{};           // other checkpoints, whose mean with the model is written
};

// Random weights for a config. Tokenizer files beside the config are copied too.
void write_new_model(const fs::path& config_file, const ModelSettings& model_settings, uint64_t seed,
                     const ExportSettings& settings);

// What rounding to the saved precision did to a merged adapter, relative to the norm of the adapter's change.
struct MergeLoss {
  double lost = 0;   // the part of the error that runs against the change: 1 if the weights round back to the base's
  double error = 0;  // all of it
};

struct ExportResult {
  std::optional<MergeLoss> merge;
  std::optional<double> quantization_error;  // see Quantizer::error
};

// Leaves out the layers that --layers cuts, and the indexers of shared layers.
ExportResult export_model(const Sources& sources, const ModelSettings& model_settings, const ExportSettings& settings);

}  // namespace gloam
