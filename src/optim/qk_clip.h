// QK-Clip: after a step, each attention head whose largest logit passed a threshold is scaled back to it.
#pragma once

#include "model/model.h"

namespace gloam {

struct QkClipSettings {
  double threshold;
  double query_share = 0.5;  // the power of a head's factor that its queries take, where it has keys of its own
};

// peaks: [layers in use, heads], the same on all ranks. A peak that is not finite scales nothing. Only the shards
// change, so this comes before the replicas share their updates. Returns the number of heads that were scaled.
int64_t clip_logits(const Model& model, const Tensor& peaks, const QkClipSettings& settings);

}  // namespace gloam
