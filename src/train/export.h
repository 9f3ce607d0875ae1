// Writing a checkpoint folder without training: a new model, or an existing one with an adapter merged in.
#pragma once

#include "train/settings.h"

namespace gloam {

struct ExportSettings {
  fs::path folder;
  bool overwrite;
  std::optional<at::ScalarType> type;
  int64_t most_shard_bytes;
};

// Random weights for a config. Tokenizer files beside the config are copied too.
void write_new_model(const fs::path& config_file, const ModelSettings& model_settings, uint64_t seed,
                     const ExportSettings& settings);

// Leaves out the layers that --layers cuts, and the indexers of shared layers.
void export_model(const Sources& sources, const ModelSettings& model_settings, const ExportSettings& settings);

}  // namespace gloam
