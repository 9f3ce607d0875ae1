// The operations of ops/rowwise.h, ops/convolution.h, ops/dispatch.h and ops/streams.h. They compute in float32, and
// round once.
#pragma once

#include "kernels/cuda/problem.h"

namespace gloam::kernels::cuda {

inline constexpr int kOctet = 8;

// A sum over rows is left as one part for each strip of so many.
inline constexpr int64_t kStripRows = 32;

// Rows of bfloat16 or float32 values. These, and all arrays of floats here, are aligned to 16 bytes.
struct AnyRows {
  void* data = nullptr;
  int64_t stride = 0;
  bool is_float32 = false;
};

struct Extent {
  int64_t rows = 0;
  int64_t width = 0;

  bool in_octets() const { return width > 0 && width % kOctet == 0; }
};

struct RmsNorm {
  static constexpr std::string_view kName = "RMS norm";

  Extent extent;
  AnyRows x{};
  const float* weight = nullptr;
  float epsilon = 0;
  AnyRows out{};
};

struct RmsNormBackward {
  static constexpr std::string_view kName = "RMS norm backward";

  Extent extent;
  AnyRows x{};
  const float* weight = nullptr;
  float epsilon = 0;
  AnyRows out_gradient{};
  AnyRows x_gradient{};
  float* scales = nullptr;  // [rows]: the inverse of each RMS
};

struct RmsNormWeightGradient {
  static constexpr std::string_view kName = "RMS norm's weight gradient";

  Extent extent;
  AnyRows x{};
  AnyRows out_gradient{};
  const float* scales = nullptr;
  float* parts = nullptr;  // [strips, width]
};

// ATen copies between strided views a value at a time, at half the speed.
struct CopyHeads {
  static constexpr std::string_view kName = "copy of heads";

  int64_t tokens = 0;
  int64_t heads = 0;
  int64_t width = 0;
  HeadsOf<const BFloat16> from{};
  HeadsOf<BFloat16> to{};
};

struct SwiGlu {
  static constexpr std::string_view kName = "SwiGLU";

  Extent extent;
  AnyRows gate{};
  AnyRows up{};
  const float* factors = nullptr;  // [rows], unaligned, or null
  float limit = 0;
  AnyRows out{};
};

struct SwiGluBackward {
  static constexpr std::string_view kName = "SwiGLU backward";

  SwiGlu forward;  // `out` holds the output's gradient
  AnyRows gate_gradient{};
  AnyRows up_gradient{};
  float* factor_gradients = nullptr;
};

// Each token has some slots, which no other token has.
struct Slots {
  Extent extent;  // of the tokens
  int64_t choices = 0;
  const int64_t* of_token = nullptr;  // [tokens, choices]
  AnyRows tokens{};
  AnyRows slots{};
};

struct CopyToSlots {
  static constexpr std::string_view kName = "copy to slots";

  Slots rows;
};

// In the order of a token's choices.
struct SumOverSlots {
  static constexpr std::string_view kName = "sum over slots";

  Slots rows;
};

// out = factor * sigmoid((x + offset) * rate) * values
struct Gate {
  static constexpr std::string_view kName = "gate";

  Extent extent;
  AnyRows x{};
  const float* offsets = nullptr;  // [width], or null for 0
  const float* rates = nullptr;    // [width], or null for 1
  float factor = 1;
  AnyRows values{};  // without data, 1
  AnyRows out{};
};

struct GateBackward {
  static constexpr std::string_view kName = "gate backward";

  Gate forward;  // `out` holds the output's gradient
  AnyRows x_gradient{};
  AnyRows value_gradients{};
};

struct Rotate {
  static constexpr std::string_view kName = "rotation";

  int64_t tokens = 0;
  int64_t heads = 0;
  int64_t width = 0;
  int64_t first_channel = 0;
  int64_t pairs = 0;
  bool interleaved = false;
  bool inverse = false;
  const float* cosines = nullptr;  // [tokens, pairs]
  const float* sines = nullptr;
  AnyRows x{};  // a row for each token
  int64_t head_stride = 0;
  AnyRows out{};  // [tokens, heads * width]
};

inline constexpr int kTaps = 4;

struct Convolution {
  static constexpr std::string_view kName = "convolution";

  Extent extent;  // of the output
  int64_t taps = 0;
  AnyRows x{};
  const int64_t* sources = nullptr;  // [rows, taps]: rows of x, or -1
  const float* filter = nullptr;     // [taps and then the bias, width]
  AnyRows out{};
};

// As far as the sums that SiLU is given.
struct ConvolutionBackward {
  static constexpr std::string_view kName = "convolution backward";

  Convolution forward;  // `out` holds the output's gradient
  AnyRows sum_gradients{};
  float* filter_parts = nullptr;  // [strips, taps and then the bias, width]
};

// The rest of the way, which is a convolution too, without the bias and SiLU.
struct ConvolutionTransposed {
  static constexpr std::string_view kName = "convolution transposed";

  Convolution linear;
};

inline constexpr int kMostStreams = 4;

// A token's streams lie side by side in its row.
struct MixStreams {
  static constexpr std::string_view kName = "mixing of streams";

  Extent extent;  // of one stream
  int inputs = 0;
  int outputs = 0;
  bool has_extra = false;
  AnyRows streams{};
  AnyRows extra{};
  const float* weights = nullptr;  // [rows, outputs, inputs and then any extra], unaligned
  AnyRows out{};
};

struct MixStreamsBackward {
  static constexpr std::string_view kName = "mixing of streams backward";

  MixStreams forward;  // `out` holds the output's gradient
  AnyRows stream_gradients{};
  AnyRows extra_gradient{};
  float* weight_gradients = nullptr;
};

// Tokens run along the last dimension of each array.
struct Sinkhorn {
  static constexpr std::string_view kName = "Sinkhorn's iterations";

  int64_t tokens = 0;
  int streams = 0;
  int normalisations = 0;  // the even ones sum over the first dimension, and the odd ones over the second
  float epsilon = 0;
  const float* matrices = nullptr;  // [streams, streams, tokens]
  float* divisors = nullptr;        // [normalisations, streams, tokens]
  float* out = nullptr;
};

struct SinkhornBackward {
  static constexpr std::string_view kName = "Sinkhorn's iterations backward";

  Sinkhorn forward;  // its results are read, and its `matrices` are not
  const float* out_gradient = nullptr;
  float* gradient = nullptr;
};

}  // namespace gloam::kernels::cuda
