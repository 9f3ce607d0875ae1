// The router of Qwen and Granite: an expert weighs as much as its probability, or as its share among the chosen ones.
#pragma once

#include "formats/config.h"
#include "model/layers/router.h"
#include "model/projection.h"

namespace gloam {

class SoftmaxRouter final : public Router {
 public:
  // `name` is that of its matrix's module.
  SoftmaxRouter(const Scope& scope, const std::string& name, const Config& config, bool normalise);

  Routing route(const Tensor& x, Choices& choices) const override;

 private:
  const ops::Backend* backend_;
  bool normalise_;
  Projection* gate_;
};

}  // namespace gloam
