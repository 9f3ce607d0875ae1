#include "base/checksum.h"

#include <array>
#include <cstring>

#include "base/files.h"
#include "base/random.h"

namespace gloam {
namespace {

constexpr size_t kBlockBytes = size_t{1} << 22U;

// Each step of a lane can be undone, so no change to a single word goes unnoticed. Several lanes keep the multiplier
// busy.
uint64_t hash_block(uint64_t seed, std::string_view block) {
  std::array<uint64_t, 8> lanes{};
  std::array<uint64_t, 8> words{};
  for (; block.size() >= sizeof words; block.remove_prefix(sizeof words)) {
    std::memcpy(words.data(), block.data(), sizeof words);
    for (size_t lane = 0; lane < lanes.size(); ++lane) lanes[lane] = scramble(lanes[lane] ^ words[lane]);
  }
  for (const uint64_t lane : lanes) seed = derive(seed, lane);
  return derive(seed, block);
}

}  // namespace

uint64_t file_checksum(const fs::path& file, int64_t part, int64_t parts) {
  const MappedFile mapped(file);
  uint64_t sum = 0;
  for (size_t at = part * kBlockBytes; at < mapped.bytes().size(); at += parts * kBlockBytes) {
    const std::string_view block = mapped.bytes().substr(at, kBlockBytes);
    sum += hash_block(at, block);
    mapped.release(block);
  }
  return sum;
}

}  // namespace gloam
