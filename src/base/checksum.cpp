#include "base/checksum.h"

#define XXH_INLINE_ALL  // so that a wheel needs no shared library
#include <xxhash.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "base/random.h"

namespace gloam {
namespace {

constexpr size_t kBlockBytes = size_t{1} << 22U;

uint64_t split_mix(uint64_t seed, std::string_view block) {
  std::array<uint64_t, 8> lanes{};
  std::array<uint64_t, 8> words{};
  for (; block.size() >= sizeof words; block.remove_prefix(sizeof words)) {
    std::memcpy(words.data(), block.data(), sizeof words);
    for (size_t lane = 0; lane < lanes.size(); ++lane) lanes[lane] = scramble(lanes[lane] ^ words[lane]);
  }
  for (const uint64_t lane : lanes) seed = derive(seed, lane);
  return derive(seed, block);
}

uint64_t sum_of_blocks(const MappedFile& file, size_t size, int64_t part, int64_t parts, BlockHash hash) {
  uint64_t sum = 0;
  for (size_t at = part * kBlockBytes; at < size; at += parts * kBlockBytes) {
    const std::string_view block = file.bytes().substr(at, std::min(kBlockBytes, size - at));
    sum += hash == BlockHash::kXxh3 ? XXH3_64bits_withSeed(block.data(), block.size(), at) : split_mix(at, block);
    file.release(block);
  }
  return sum;
}

}  // namespace

uint64_t file_checksum(const fs::path& file, int64_t part, int64_t parts, BlockHash hash) {
  const MappedFile mapped(file);
  return sum_of_blocks(mapped, mapped.bytes().size(), part, parts, hash);
}

uint64_t checksum(const MappedFile& file, size_t size) { return sum_of_blocks(file, size, 0, 1, BlockHash::kXxh3); }

uint64_t checksum(std::string_view bytes) { return XXH3_64bits(bytes.data(), bytes.size()); }

}  // namespace gloam
