// The operations of ops/rowwise.h, ops/convolution.h, ops/dispatch.h and ops/streams.h on the CUDA kernels, for inputs
// that have been checked. Each gives nothing, and a warning, if its kernels do not fit.
#pragma once

#include <optional>

#include "ops/rowwise.h"

namespace gloam::ops {

std::optional<Tensor> gpu_rms_norm(const Tensor& x, const Tensor& weight, double epsilon);

std::optional<Tensor> gpu_swiglu(const Tensor& gate, const Tensor& up, const Tensor& factors, double limit);

std::optional<Tensor> gpu_gate(const Gate& terms, at::ScalarType type);

std::optional<Tensor> gpu_rope(const Tensor& x, const Angles& angles, int64_t first_channel, Pairing pairing);

// to.copy_(from), for views of [tokens, heads, width]. It takes all that ATen does.
void gpu_copy_heads(const Tensor& to, const Tensor& from);

// filter: [taps and then the bias, channels], float32, contiguous.
std::optional<Tensor> gpu_convolution(const Tensor& x, const Tensor& sources, const Tensor& filter);

std::optional<Tensor> gpu_mix_streams(const Tensor& streams, const Tensor& extra, const Tensor& weights);

std::optional<Tensor> gpu_sinkhorn(const Tensor& matrices, int64_t iterations, double epsilon);

// slots: [tokens, choices], int64, each slot once. These two are not differentiable: see ops/dispatch.h.
std::optional<Tensor> gpu_copy_to_slots(const Tensor& x, const Tensor& slots);
std::optional<Tensor> gpu_sum_over_slots(const Tensor& x, const Tensor& slots);

}  // namespace gloam::ops
