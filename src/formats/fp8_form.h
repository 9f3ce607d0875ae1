// The form in which the makers publish FP8 checkpoints, and what vLLM, SGLang and transformers need to load one.
#pragma once

#include <array>
#include <span>

#include "formats/config.h"
#include "formats/safetensors.h"

namespace gloam {

inline constexpr std::array<int64_t, 2> kPublishedBlock{128, 128};

// Real ones sit near 34 and differ by tenths, which bfloat16 cannot hold. They are float32 in every checkpoint.
bool is_router_bias(std::string_view name);

// Whether it is a projection of a layer, and not one that publishers leave as it is, such as a router.
bool is_quantizable(const TensorInfo& tensor);

// Gives each floating-point tensor of a checkpoint the type that it has in the family's published FP8 checkpoints.
void choose_published_types(const Config& config, std::span<TensorInfo> tensors);

// Whether the config says that scales are powers of two, as DeepSeek-V3.2's does.
bool has_power_of_two_scales(const Config& config);

// The module that a server loads this tensor into. It stacks several matrices of a checkpoint into one, such as a
// layer's routed experts, and those must be all FP8 or none.
std::string served_module(const std::string& name);

// For a matrix of a shared expert, the served module of the routed experts, among which SGLang puts it.
std::optional<std::string> routed_beside(const std::string& name);

// Makes the config's quantization_config true of `tensors`, which loaders trust over the files. Of those that are not
// FP8, the ones that `is_news` picks are added to its list of such modules.
void describe_fp8(Json& config, std::span<const TensorInfo> tensors, std::array<int64_t, 2> block,
                  const std::function<bool(size_t index)>& is_news);

}  // namespace gloam
