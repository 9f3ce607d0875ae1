// Causal attention over packed samples on Hopper, as kernels/cpu/attention/flash_attention.h defines it without a
// selection.
//
// The backward pass has no atomics. One kernel goes by queries and one by keys, and each finds the probabilities again.
#pragma once

#include "kernels/cuda/problem.h"

namespace gloam::kernels::cuda::flash {

inline constexpr int kBlockQueries = 128;
inline constexpr int kBlockKeys = 64;

constexpr bool has_kernels(int64_t key_width, int64_t value_width) {
  if (key_width != value_width) return key_width == 192 && value_width == 128;
  return key_width == 64 || key_width == 128 || key_width == 256;
}

// Queries at consecutive positions of one sample.
struct Queries {
  int32_t first_row;
  int32_t count;
  int32_t position;
  int32_t first_key;  // the row of the sample's position 0
};

// Keys at consecutive positions of one sample, and the runs of that sample's queries.
struct Keys {
  int32_t first_row;
  int32_t count;
  int32_t position;
  int32_t first_run;
  int32_t runs;
};

// All rows, here and below, start at multiples of 16 bytes.
struct Inputs {
  int32_t key_width = 0;
  int32_t value_width = 0;
  int32_t heads = 0;
  int32_t key_heads = 0;
  float scale = 1;  // positive
  HeadsOf<const BFloat16> queries{};
  HeadsOf<const BFloat16> keys{};
  HeadsOf<const BFloat16> values{};
};

// Each block takes one head of one of these. The costliest come first.
template <typename Part>
struct Parts {
  const Part* list = nullptr;
  int32_t count = 0;
};

struct Attention {
  static constexpr std::string_view kName = "flash attention";
  Inputs inputs;
  Parts<Queries> parts{};  // of at most kBlockQueries
  HeadsOf<BFloat16> out{};
  HeadsOf<float> statistics{};  // the log of each softmax's denominator, and its largest logit
};

// What the keys' gradients need to know of a query's head. It has the size of one asynchronous copy.
struct alignas(16) Summary {
  float exponent_offset;  // added to a logit in base 2, it gives the log of its probability
  float mean_gradient;    // of the probabilities, which is the output times its gradient
};

struct QueryGradients {
  static constexpr std::string_view kName = "flash attention's query gradients";
  Inputs inputs;
  Parts<Queries> parts{};
  HeadsOf<const BFloat16> out{};
  HeadsOf<const BFloat16> out_gradient{};
  HeadsOf<const float> statistics{};
  HeadsOf<BFloat16> gradients{};
  Summary* summaries = nullptr;  // [queries, heads], which this writes
};

struct KeyGradients {
  static constexpr std::string_view kName = "flash attention's key gradients";
  Inputs inputs;
  Parts<Keys> parts{};  // of at most kBlockKeys
  const Queries* runs = nullptr;
  HeadsOf<const BFloat16> out_gradient{};
  const Summary* summaries = nullptr;
  HeadsOf<BFloat16> key_gradients{};
  HeadsOf<BFloat16> value_gradients{};
};

}  // namespace gloam::kernels::cuda::flash
