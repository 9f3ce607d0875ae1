// What those who pose the problems of kernels/cuda/rowwise/problems.h share.
#pragma once

#include "base/error.h"
#include "device/gpu.h"
#include "kernels/cuda/rowwise/problems.h"
#include "ops/backend.h"
#include "ops/gpu/proof.h"
#include "ops/gpu/views.h"

namespace gloam::ops {

namespace cuda = kernels::cuda;

inline constexpr int64_t kProofRows = cuda::kStripRows + 5;

inline cuda::AnyRows any_rows(const Tensor& tensor) {
  require(tensor.scalar_type() == at::kFloat || tensor.scalar_type() == at::kBFloat16,
          "the GPU kernels do not take tensors of type ", tensor.scalar_type());
  return {tensor.data_ptr(), tensor.stride(0), tensor.scalar_type() == at::kFloat};
}

inline cuda::Extent extent_of(const Tensor& matrix) { return {matrix.size(0), matrix.size(1)}; }

inline Tensor empty_rows_like(const Tensor& x) { return at::empty(x.sizes(), x.options()); }

inline Tensors empty_gradients(const Tensors& inputs) {
  Tensors gradients;
  for (const Tensor& input : inputs) gradients.push_back(input.defined() ? empty_rows_like(input) : input);
  return gradients;
}

inline Tensor rows_of_noise(const Tensor& like, uint64_t seed) {
  return proof_noise(resized(like.sizes(), 0, kProofRows), like.scalar_type(), seed);
}

// Whether a kernel solves the problem. If so, it has been compared with the reference.
template <typename Problem>
bool is_proven(const Problem& problem, const std::string& what, const std::function<double()>& error) {
  if (!gpu()->solves(problem)) {
    warn_of_reference(what);
    return false;
  }
  return prove_once(what, error);
}

inline cuda::AnyRows rows_if_any(const Tensor& tensor) { return tensor.defined() ? any_rows(tensor) : cuda::AnyRows(); }

}  // namespace gloam::ops
