// Choosing the next token.
#pragma once

#include <ATen/core/Generator.h>

#include "tensor/tensor.h"

namespace gloam {

struct Sampling {
  double temperature;  // 0 takes the likeliest token
  double top_p;
  uint64_t seed;
  int64_t max_new_tokens;
  std::vector<int64_t> stop_ids{};  // which end an answer, and are no part of it
};

class Sampler {
 public:
  explicit Sampler(const Sampling& sampling);

  // logits: [vocabulary], float32, on the host
  int64_t draw(const Tensor& logits);

 private:
  double temperature_;
  double top_p_;
  at::Generator generator_;
};

}  // namespace gloam
