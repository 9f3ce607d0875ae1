// Checksums against damage, about as fast as memory.
#pragma once

#include <cstdint>
#include <string_view>

#include "base/files.h"

namespace gloam {

enum class BlockHash : uint8_t {
  kXxh3,
  kSplitMix,  // that of the checkpoints whose checksums.json names no hash
};

// The sum over the file's blocks of a hash of each block and its place. `parts` processes can share the work: each
// takes one `part`, and their results add up, modulo 2^64, to that of one process.
uint64_t file_checksum(const fs::path& file, int64_t part, int64_t parts, BlockHash hash);

// The same with XXH3, of the first `size` bytes. They do not stay in this process's resident set.
uint64_t checksum(const MappedFile& file, size_t size);

uint64_t checksum(std::string_view bytes);

}  // namespace gloam
