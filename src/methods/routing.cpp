#include "methods/routing.h"

#include "model/layers/router.h"

namespace gloam {
namespace {

constexpr int64_t kUnrecorded = -1;  // no expert is below it, so a maximum over ranks keeps what any rank recorded

Tensor own_places(const LabelledMicroBatch& packed) {
  return rows_of(packed.batch_rows, packed.inputs.layout.own_rows()).cpu();
}

}  // namespace

void RoutingRecorder::after(int64_t layer, const LabelledMicroBatch& packed, const Choices& choices) {
  if (layer >= model_->layers() || !choices.experts.defined()) return;
  pieces_[layer].places.push_back(own_places(packed));
  pieces_[layer].experts.push_back(choices.experts.to(at::kCPU, at::kShort));
}

Tensor RoutingRecorder::gather_layer(int64_t layer, const Tensor& starts, int64_t tokens, int64_t width) const {
  const Tensor own = at::full({tokens, width}, kUnrecorded, at::kInt);
  if (const auto& [places, experts] = pieces_[layer]; !places.empty()) {
    const Tensor all = at::cat(places);
    const Tensor rows = starts.index_select(0, all.floor_divide(kPlacesPerAnswer)) + all.remainder(kPlacesPerAnswer);
    own.index_copy_(0, rows, at::cat(experts).to(at::kInt));
  }
  return model_->mesh().all.all_reduce(own, Reduction::kMax).to(at::kShort);
}

Tensors RoutingRecorder::finish(const Batch& samples, int64_t answers_per_prompt) const {
  int64_t width = 0;
  for (const DecoderLayer& layer : model_->decoder().layers) {
    if (const Router* router = layer.mlp().router()) width = router->experts_per_token();
  }
  const Tensor lengths = index_tensor(samples.lengths());
  const Tensor starts = lengths.cumsum(0) - lengths;
  Tensors layers;
  for (int64_t layer = 0; layer < model_->layers(); ++layer) {
    layers.push_back(gather_layer(layer, starts, samples.tokens(), width));
  }
  const Tensors columns = at::stack(layers, 1).split_with_sizes(samples.lengths());
  for (int64_t index = 0; index < std::ssize(columns); ++index) {
    const Tensor& column = columns[index];
    // Answers that shared a prefill have it from the first of them.
    if (index % answers_per_prompt > 0 && column[0].max().item<int64_t>() == kUnrecorded) {
      const Range prompt{0, samples.samples()[index].first_labelled()};
      rows_of(column, prompt).copy_(rows_of(columns[index - 1], prompt));
    }
  }
  return columns;
}

Choices RoutingReplayer::before(int64_t layer, const LabelledMicroBatch& packed) {
  if (layer >= experts_.size(1) || experts_[0][layer][0].item<int64_t>() == kUnrecorded) return {};
  const Tensor experts = experts_.select(1, layer).index_select(0, own_places(packed)).to(at::kLong);
  return {.selection = {}, .experts = upload(experts, packed.batch_rows.device()), .has_gaps = true};
}

}  // namespace gloam
