// Routing replay: the trainer sends each token to the experts that the sampler chose for it, and weighs them by its own
// router's scores. Otherwise rounding would turn some near ties, and those tokens would be trained on another path.
#pragma once

#include "engine/engine.h"

namespace gloam {

// [tokens, layers, experts for each token], int16. A layer without experts has -1, as has a sample's last token, which
// the sampler never ran.
inline constexpr const char* kExpertsColumn = "experts";

// For GenerationHooks.
class RoutingRecorder final : public ChoiceObserver {
 public:
  explicit RoutingRecorder(const Model& model) : model_(&model), pieces_(model.layers()) {}

  Choices before(int64_t /*layer*/, const LabelledMicroBatch& /*packed*/) override { return {}; }
  void after(int64_t layer, const LabelledMicroBatch& packed, const Choices& choices) override;

  // Joins what all ranks have recorded, into the column of each sample: a prompt with one of its answers.
  Tensors finish(const Batch& samples, int64_t answers_per_prompt) const;

 private:
  struct Pieces {
    Tensors places;  // see kPlacesPerAnswer
    Tensors experts;
  };

  Tensor gather_layer(int64_t layer, const Tensor& starts, int64_t tokens, int64_t width) const;

  const Model* model_;
  std::vector<Pieces> pieces_;  // by layer
};

class RoutingReplayer final : public ChoiceObserver {
 public:
  explicit RoutingReplayer(const Batch& batch) : experts_(batch.column(kExpertsColumn)) {}

  Choices before(int64_t layer, const LabelledMicroBatch& packed) override;
  void after(int64_t /*layer*/, const LabelledMicroBatch& /*packed*/, const Choices& /*choices*/) override {}

 private:
  Tensor experts_;
};

}  // namespace gloam
