// A checksum against damage, about as fast as memory.
#pragma once

#include <cstdint>
#include <filesystem>

namespace gloam {

// The sum over the file's blocks of a hash of each block and its place. `parts` processes can share the work: each
// takes one `part`, and their results add up, modulo 2^64, to that of one process.
uint64_t file_checksum(const std::filesystem::path& file, int64_t part = 0, int64_t parts = 1);

}  // namespace gloam
