#pragma once

#include "model/block.h"
#include "model/projection.h"

namespace gloam {

// down(silu(gate(x)) * up(x)), with its channels split by tensor parallel.
class Mlp final : public Block {
 public:
  Mlp(const Scope& scope, int64_t hidden, int64_t width, bool bias = false);

  State forward(const State& input, const Pass& pass, Choices& choices) const override;
  std::string kind() const override { return "a dense MLP"; }
  int64_t saved_width() const override { return 3 * width_; }

 private:
  int64_t width_;
  const Projection* gate_;
  const Projection* up_;
  const Projection* down_;
};

}  // namespace gloam
