// Megatron's indexed dataset: PREFIX.bin holds the ids, and PREFIX.idx says where each sequence and document lies.
#pragma once

#include "base/files.h"
#include "base/range.h"

namespace gloam {

struct MegatronCorpus {
  fs::path path;                 // of the .bin
  int64_t id_bytes;              // 2 for uint16, or 4 or 8 for signed integers
  std::vector<Range> documents;  // in ids from the start of the file
};

// PREFIX.bin, for that, PREFIX.idx or PREFIX alone. Nothing unless the index is there.
std::optional<fs::path> megatron_corpus_at(const fs::path& path);

// Reads the index, and checks it against the size of the ids' file.
MegatronCorpus read_megatron_corpus(const fs::path& bin);

}  // namespace gloam
