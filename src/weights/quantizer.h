// Making a 4-bit checkpoint: which matrices, and their codes.
#pragma once

#include "formats/checkpoint.h"

namespace gloam {

class Quantizer {
 public:
  using Values = std::function<Tensor(const std::string& name)>;  // of any matrix, in float32

  // `name` is nvfp4 or int4. `base` is what the matrices come from, if they are not new.
  explicit Quantizer(std::string_view name, const Weights* base = nullptr)
      : scheme_(&find_scheme(name, "compressed-tensors")), base_(base) {}

  // Gives its scheme to the routed experts, or without any to all projections, but not to those of an MTP block.
  void choose(const Config& config, std::vector<TensorInfo>& tensors);

  // The last that it asks of `values` is the matrix itself.
  Stored encode(const TensorInfo& matrix, const Values& values);

  // The norm of the error in all that it has encoded, over their own.
  double error() const { return squares_ == 0 ? 0 : std::sqrt(squared_error_ / squares_); }

 private:
  // Matrices that a server multiplies as one, and that so share their outer scale.
  struct Fused {
    std::vector<std::string> names;
    std::optional<float> peak;
  };

  std::optional<Stored> in_same_form(const TensorInfo& matrix) const;
  float shared_peak(const std::string& name, const Values& values);

  const Scheme* scheme_;
  const Weights* base_;
  std::map<std::string, Fused> fused_;
  double squares_ = 0;
  double squared_error_ = 0;
};

}  // namespace gloam
