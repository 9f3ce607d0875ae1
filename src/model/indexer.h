// The lightning indexer of sparse attention, which picks the tokens that each query attends to.
#pragma once

#include "formats/config.h"
#include "model/pass.h"
#include "model/projection.h"
#include "ops/top_k.h"

namespace gloam {

class Indexer {
 public:
  Indexer(const Scope& scope, const Config& config, ops::Pairing pairing);

  // Makes or replays `choices.selection`, from the resident rows of the layer's input and of its normalised query
  // latent. It stays undefined if no sample is longer than the top-k.
  void select(const Tensor& x, const Tensor& query_latent, const Pass& pass, Choices& choices) const;

 private:
  Tensor keys(const Tensor& own_x, const ops::Angles& own_angles, const Pass& pass) const;

  int64_t heads_;
  int64_t width_;
  int64_t slots_;
  ops::Pairing pairing_;
  const Projection* query_;
  const Projection* key_;
  const Parameter* key_gain_;
  const Parameter* key_bias_;
  const Projection* head_weights_;
};

}  // namespace gloam
