// KDA's recurrence, as kernels/cpu/recurrence.h defines it, a chunk of tokens at a time. With S the state before a
// chunk, b the betas, and D(s, t) the decay of the tokens after s up to and including t:
//
//   Q = q D(start, t)    K = k D(start, t)    W = k D(t, end)
//   P[t, s] = q_t . k_s D(s, t) for s <= t    A[t, s] = k_t . k_s D(s, t) for s < t    Y = A (I + b A)^-1
//
//   E = (I - Y b) (v - K S)    out = Q S + P b E    S = D(start, end) S + W' b E
//
// E holds the errors that the tokens correct, and b E is what they write. The first two lines need no state, so all
// chunks are prepared at once. The third is a scan, in which the columns of the state do not meet.
#pragma once

#include "kernels/cuda/problem.h"

namespace gloam::kernels::cuda::kda {

inline constexpr int kChunkTokens = 64;
inline constexpr int kKeyWidth = 128;
inline constexpr int kScanColumns = 64;  // of the state, for one block. The values' width is a multiple of it.

// Rows of bfloat16 values are aligned to 16 bytes, and so are those of float32 values unless they hold only one.
using Narrow = HeadsOf<BFloat16>;
using Wide = HeadsOf<float>;

// It lies within one run, and is not empty.
struct Chunk {
  int64_t first_row;
  int64_t tokens;
};

struct Run {
  int64_t first_row;
  int64_t tokens;
  int64_t first_chunk;
  int64_t continues;  // 1 if it starts from the initial state, and 0 if from zeros
  int64_t state_row;  // of the output, from which its last state is written, or -1
};

struct Sizes {
  int64_t runs = 0;
  int64_t chunks = 0;
  int64_t heads = 0;
  int64_t key_width = 0;
  int64_t value_width = 0;

  bool supported() const { return key_width == kKeyWidth && value_width > 0 && value_width % kScanColumns == 0; }
};

struct Inputs {
  Narrow queries;
  Narrow keys;
  Narrow values;
  Wide log_decays;
  Wide betas;
};

// NOLINTBEGIN(*-c-arrays): device code has no std::array
struct Scales {
  float decays[kKeyWidth];  // D(start, end)
  float betas[kChunkTokens];
};
// NOLINTEND(*-c-arrays)

struct Prepared {
  Narrow queries;            // Q
  Narrow keys;               // K
  Narrow writers;            // W
  Narrow pairs;              // P, [tokens, heads, kChunkTokens]
  Narrow corrections;        // Y, the same
  Scales* scales = nullptr;  // [chunks, heads]
};

struct Prepare {
  static constexpr std::string_view kName = "KDA chunks";

  Sizes sizes;
  const Chunk* chunks = nullptr;
  Inputs inputs{};
  Prepared prepared{};
};

// Snapshots of states are [chunks, heads, value width * key width], in an order that only the kernels know.

struct Scan {
  static constexpr std::string_view kName = "KDA scan";

  Sizes sizes;
  const Run* runs = nullptr;
  Prepared prepared{};
  Narrow values{};
  Wide initial{};  // [key width, heads, value width]

  // The forward pass asks for this,
  Wide out{};  // [tokens and then states, heads, value width]
  // and the backward pass for these.
  Narrow errors{};
  BFloat16* states = nullptr;  // before each chunk
};

struct ScanBackward {
  static constexpr std::string_view kName = "KDA scan backward";

  Sizes sizes;
  const Run* runs = nullptr;
  Prepared prepared{};
  Narrow out_gradient{};
  Wide kept_gradients{};  // the output's gradient in float32, of which only the states' rows are read

  Narrow value_gradients{};
  Narrow write_gradients{};             // of b E
  BFloat16* state_gradients = nullptr;  // after each chunk
};

struct Gradients {
  static constexpr std::string_view kName = "KDA chunks backward";

  Sizes sizes;
  const Chunk* chunks = nullptr;
  Inputs inputs{};
  Narrow errors{};
  Narrow out_gradient{};
  Narrow write_gradients{};
  const BFloat16* states = nullptr;
  const BFloat16* state_gradients = nullptr;

  Inputs gradients{};  // all but the values'
};

}  // namespace gloam::kernels::cuda::kda
