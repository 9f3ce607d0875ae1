// Continuing a sequence of tokens, on one rank.
#pragma once

#include <ATen/core/Generator.h>

#include "model/model.h"

namespace gloam {

struct Sampling {
  double temperature;  // 0 takes the likeliest token
  double top_p;
  uint64_t seed;
};

class Continuation {
 public:
  Continuation(const Model& model, std::vector<int64_t> prompt, at::ScalarType type, AttentionForm attention,
               Sampling sampling);

  int64_t next_token();

 private:
  Tensor run(const std::vector<int64_t>& ids);
  int64_t sample(const Tensor& logits);

  const Model* model_;
  at::ScalarType type_;
  AttentionForm attention_;
  Sampling sampling_;
  at::Generator generator_;
  KeyCache cache_;
  int64_t cached_ = 0;
  std::vector<int64_t> unread_;
};

}  // namespace gloam
