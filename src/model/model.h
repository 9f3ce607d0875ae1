// A model as its config declares it, placed on a mesh. It has no values until weights/loading.h gives it some.
//
// It is a chain of *units*: the embedding, each decoder layer, and the head. A unit is what a step runs, recomputes,
// gathers weights for and reduces gradients after.
#pragma once

#include <optional>

#include "formats/rope_config.h"
#include "model/decoder.h"
#include "model/registry.h"

namespace gloam {

struct ModelSettings {
  std::optional<int64_t> layers;
  std::optional<std::string> index_pattern;
  bool dense = false;     // sparse attention takes every earlier token
  int64_t mtp_steps = 0;  // how often the MTP block runs. With 0 it is just carried through.
  RopeChange rope{};
};

// Whether the config announces an MTP block that belongs in a checkpoint of these layers.
bool announces_mtp(const Config& file_config, const ModelSettings& settings);

class Model {
 public:
  Model(const Config& config, const ModelSettings& settings, const Mesh& mesh);
  Model(const Model&) = delete;  // its layers point into its registry
  Model& operator=(const Model&) = delete;
  ~Model() = default;

  // The whole config.json, and its part for the language model.
  const Config& file_config() const { return file_config_; }
  const Config& config() const { return config_; }
  const Mesh& mesh() const { return *mesh_; }
  const Decoder& decoder() const { return decoder_; }
  // For every projection that has an adapter.
  void set_dropout(double rate);

  Registry& registry() { return registry_; }
  const Registry& registry() const { return registry_; }

  void set_backend(const ops::Backend& backend) { registry_.backend = backend; }

  int64_t layers() const { return layers_; }
  int64_t head_unit() const { return layers_ + 1; }
  Range held_units() const { return units_of_stage(layers_, mesh_->pipeline); }

  // The decoder's layers, and then the MTP block's if that is in use.
  int64_t layers_in_use() const { return layers_ + (decoder_.mtp ? 1 : 0); }
  int64_t mtp_steps() const { return mtp_steps_; }
  // Each index from `layers()` on is a step of the MTP block.
  const DecoderLayer& layer(int64_t index) const;

  bool has_experts() const;

  // Whether this layer or a later one shares a selection that was made before it.
  bool inherits_selection(int64_t layer) const;

  // Empty for a family without indexers.
  const std::string& index_pattern() const { return index_pattern_; }
  // The same, followed by the config's letters for the layers that are cut.
  std::string whole_index_pattern() const;
  bool can_share_selections() const;

  // The config of a checkpoint that holds just this model: cut to its layers, and with its pattern.
  Json own_config() const;
  // The config as it came, with the pattern spelled out.
  Json whole_config() const;

  // Those that this rank holds and trains.
  std::vector<Parameter*> trained_parameters();

  // ids: one for each of the layout's rows
  MicroBatch make_micro_batch(TokenLayout layout, const std::vector<int64_t>& ids, AttentionForm attention) const;

 private:
  Config file_config_;
  Config config_;
  const Mesh* mesh_;
  int64_t layers_;
  int64_t mtp_steps_;
  bool dense_;
  std::string index_pattern_;
  Registry registry_;
  Decoder decoder_;
};

}  // namespace gloam
