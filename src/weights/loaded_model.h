// A model with its values, its adapter, and the knowledge of where they came from.
#pragma once

#include "weights/saving.h"
#include "weights/sources.h"
#include "weights/tuning.h"
#include "weights/whole_modules.h"

namespace gloam {

class LoadedModel {
 public:
  using Check = std::function<bool(const LoadedModel&)>;

  // Reads headers and this rank's trainable slices. Frozen weights stay mapped. `before_loading` sees a model whose
  // shapes have been checked, and whose base takes no memory yet. It returns whether to offload that.
  LoadedModel(Folders folders, const ModelSettings& settings, const TuningSettings& tuning, const Mesh& mesh,
              const Check& before_loading = nullptr);

  Model& model() { return model_; }
  const Model& model() const { return model_; }
  const ModelSettings& settings() const { return settings_; }
  const Folders& folders() const { return folders_; }
  const Weights& weights() const { return weights_; }
  // Null without --adapter.
  const PeftAdapter* stored_adapter() const { return stored_ ? &*stored_ : nullptr; }
  const std::vector<WholeTensor>& whole_tensors() const { return whole_; }

  // The whole tensor as it was before any update, read from the input files. A new adapter starts as no change.
  Stored starting_values(const Parameter& parameter) const;

  // Refuses a config that spells two patterns, unless one has been chosen.
  void require_one_pattern() const;

  // Changes with the model's and the adapter's files.
  uint64_t fingerprint(ByteSample sample) const;

  // The text files that go with what is saved. An adapter gets none if they are its base's.
  void set_text(TextFiles text);
  bool has_text() const { return text_.has_value(); }

  // A saved config states a context of at least so many tokens.
  void set_longest_trained(int64_t tokens) { longest_trained_ = tokens; }

  // Writes what trains, as a PEFT adapter or a Hugging Face checkpoint, into a folder that exists. With `exact`,
  // trained tensors are float32, so that `restore` brings back every bit.
  void save(const fs::path& folder, std::optional<at::ScalarType> type, bool exact, World& world) const;
  // A model's tensor that the folder lacks stays as it is.
  void restore(const fs::path& folder);
  // Refuses a folder that `restore` would fail on halfway, or that would then compute something else.
  void check_restorable(const fs::path& folder) const;
  // Refuses a checkpoint of a whole model, if what `restore` would leave as it is differs from what that holds.
  void require_frozen_as_in(const fs::path& folder) const;
  double dropout() const { return lora_ ? lora_->dropout() : 0; }
  bool has_adapter() const { return lora_.has_value(); }

  // Of what `save` writes. With only factors, it reads nothing from the model's files.
  bool saves_only_factors() const;
  bool is_rounded_when_saved(std::optional<at::ScalarType> type) const;
  bool saves_plain_bfloat16(std::optional<at::ScalarType> type) const;
  int64_t least_saved_bytes(std::optional<at::ScalarType> type) const;

  // "glm_moe_dsa, 4 layers, 1,150,000 parameters, ..."
  std::string describe() const;

 private:
  void add_stored(const fs::path& folder, const TuningSettings& tuning);
  void add_fresh(const TuningSettings& tuning);
  void save_adapter(const fs::path& folder, const LoraConfig& config, at::ScalarType type, World& world) const;
  Outgoing outgoing(const WholeTensor& tensor, at::ScalarType type, const World& world) const;

  Folders folders_;
  ModelSettings settings_;  // with the pattern and the RoPE of the adapter, unless others were chosen
  Config given_config_;     // before those
  Model model_;
  Weights weights_;
  std::optional<PeftAdapter> stored_;
  std::optional<LoraConfig> lora_;  // as it is saved
  std::vector<WholeTensor> whole_;
  std::optional<TextFiles> text_;
  int64_t longest_trained_ = 0;
};

// Refuses a form of attention that no layer has.
void check_attention_form(const Model& model, AttentionForm form);

}  // namespace gloam
