// What hosts and CUDA kernels share. It is plain C++, so that the engine can pose problems without nvcc.
//
// A problem is a trivially copyable struct of device pointers and sizes, with a unique `kName`.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace gloam::kernels::cuda {

struct BFloat16 {
  uint16_t bits;
};

// [tokens, heads, width], contiguous along the width. Strides count elements.
template <typename Value>
struct HeadsOf {
  Value* data = nullptr;
  int64_t token_stride = 0;
  int64_t head_stride = 0;
};

// [rows, columns], contiguous along a row.
template <typename Value>
struct RowsOf {
  Value* data = nullptr;
  int64_t stride = 0;
};

// A matrix in bfloat16, as Hopper's copy engine knows it. Only `map_tiles` and `copy_tile` know what the bytes mean.
struct alignas(64) TileMap {
  std::array<uint64_t, 16> words;
};

// A query sees the keys from `first_key` on, `count` of them.
struct KeySpan {
  int32_t first_key;
  int32_t count;
};

struct Card {
  int capability = 0;        // of the code that it runs: 80 for sm_80, and 90 for sm_90a alone
  int64_t shared_bytes = 0;  // that one block may have
};

// One kernel, as the engine sees it. Several may solve the same problem, for different sizes or cards.
struct KernelEntry {
  std::string_view problem_name;
  bool (*fits)(const void* problem, const Card& card);
  void (*launch)(const void* problem, void* stream);
};

}  // namespace gloam::kernels::cuda
