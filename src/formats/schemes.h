// The ways in which checkpoints store a quantised matrix. One table of them serves reading, counting and writing.
#pragma once

#include <set>

#include "formats/safetensors.h"
#include "tensor/stored.h"

namespace gloam {

inline constexpr const char* kScaleSuffix = "_scale_inv";

// The type of a matrix whose codes have four bits.
inline constexpr at::ScalarType kFourBits = at::kQUInt4x2;

using BlockSize = std::array<int64_t, 2>;

// Its tensors' names follow the module's. One that it does not have is null.
struct Scheme {
  struct Part {
    const char* name;
    at::ScalarType type;  // scales that are bfloat16 or float32 here may have any wide type
  };

  std::string_view name;
  std::string_view method;  // of a quantization_config
  Part codes;
  Part scales;
  const char* outer = nullptr;
  const char* zeros = nullptr;
  const char* groups = nullptr;
  const char* shape = nullptr;
  int64_t group_size = 0;   // unless the config states it
  bool transposed = false;  // its tensors are [inputs, outputs]
  kernels::NibbleFormat format{};

  bool is_fp8() const { return codes.type == at::kFloat8_e4m3fn; }
};

const Scheme& find_scheme(std::string_view name, std::string_view method);

struct Quantization {
  const Scheme* scheme;
  BlockSize block;
  std::vector<TensorInfo> parts;  // the codes, the scales, and then the others
};

// What a config says of all its modules. The tensors decide the rest, since published lists of modules are incomplete.
struct SchemeHints {
  std::string method{};  // empty without a quantization_config
  std::vector<BlockSize> fp8_blocks{};
  std::vector<int64_t> group_sizes{};
  std::set<std::string> required{};  // parts that a scheme may be without, and these modules may not
};

// Every tensor by its name, with each quantised matrix as the one weight that it stands for. It reads no data.
std::map<std::string, TensorInfo> find_quantized(const MappedTensors& tensors, const SchemeHints& hints,
                                                 const std::string& where);

// A view of such a matrix.
Stored view_quantized(const TensorInfo& matrix, const MappedTensors& tensors);

// The same matrix as the scheme would store it, with the parts that it must have.
TensorInfo quantized_as(TensorInfo matrix, const Scheme& scheme, BlockSize block,
                        const std::set<std::string>& required = {});

// The values of those parts, for a scheme that is not transposed and has no zero points.
Tensors parts_of(const Stored& matrix, const Scheme& scheme);

// Of a tensor and all its parts.
int64_t stored_bytes(const TensorInfo& tensor);

// For a server's quantised KV cache. It has no bearing on the weights.
inline bool is_cache_scale(std::string_view name) {
  return name.ends_with(".k_scale") || name.ends_with(".v_scale") || name.ends_with(".q_scale");
}

}  // namespace gloam
