// Scattering to places that all differ. In its deterministic mode LibTorch would sort them first, which only places
// that repeat have need of.
#pragma once

#include "tensor/tensor.h"

namespace gloam::ops {

// As Tensor::scatter_, which it returns.
Tensor scatter_distinct(const Tensor& into, int64_t dimension, const Tensor& places, const Tensor& values);

// into[rows[i]] = values[i]
void scatter_rows(const Tensor& into, const Tensor& rows, const Tensor& values);

// As Tensor::gather along the rows of a matrix, whose backward pass is such a scatter.
Tensor gather_distinct(const Tensor& matrix, const Tensor& columns);

}  // namespace gloam::ops
