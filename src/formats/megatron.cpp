#include "formats/megatron.h"

#include <cstring>
#include <map>

#include "base/error.h"

namespace gloam {
namespace {

// The header is this, a uint64 version, a byte for the ids' type, and the uint64 counts of sequences and of borders
// between documents. Then come the sequences' int32 lengths, their int64 offsets in bytes, and the int64 borders.
constexpr std::string_view kMagic{"MMIDIDX\0\0", 9};
constexpr int64_t kVersionAt = 9;
constexpr int64_t kTypeAt = 17;
constexpr int64_t kCountsAt = 18;
constexpr int64_t kHeaderBytes = 34;

// Nothing in the index is aligned.
template <typename Number>
Number number_at(std::string_view bytes, int64_t start, int64_t index = 0) {
  Number number{};
  std::memcpy(&number, &bytes[start + index * sizeof number], sizeof number);
  return number;
}

fs::path index_of(const fs::path& bin) { return fs::path(bin).replace_extension(".idx"); }

int64_t read_id_bytes(std::string_view index, const std::string& where) {
  static const std::map<int, int64_t> kBytes = {{4, 4}, {5, 8}, {8, 2}};
  require(std::ssize(index) >= kHeaderBytes && index.starts_with(kMagic) && number_at<uint64_t>(index, kVersionAt) == 1,
          where, " is not an index of version 1 from Megatron's tools/preprocess_data.py.");
  const int type = number_at<uint8_t>(index, kTypeAt);
  require(kBytes.contains(type), where, ": the ids have the type ", type, ", and gloam reads uint16, int32 and int64.");
  return kBytes.at(type);
}

}  // namespace

std::optional<fs::path> megatron_corpus_at(const fs::path& path) {
  const bool has_suffix = path.extension() == ".bin" || path.extension() == ".idx";
  if (!has_suffix && fs::exists(path)) return std::nullopt;
  fs::path bin = has_suffix ? fs::path(path).replace_extension(".bin") : fs::path(path.native() + ".bin");
  if (fs::exists(index_of(bin))) return bin;
  require(path.extension() != ".bin" || !fs::exists(path), path.string(),
          " is read as a Megatron corpus, but its index ", index_of(bin).string(), " is missing.");
  return std::nullopt;
}

MegatronCorpus read_megatron_corpus(const fs::path& bin) {
  const std::string where = index_of(bin).string();
  require(fs::is_regular_file(bin), where, " is the index of a Megatron corpus, but ", bin.string(), " is missing.");
  const MappedFile mapped(index_of(bin));
  const std::string_view index = mapped.bytes();
  MegatronCorpus corpus{bin, read_id_bytes(index, where), {}};
  const auto check = [&](bool holds, const char* fault) {
    if (!holds) fail(where, " ", fault, ". Copy both files of the corpus again, or make them anew.");
  };
  const auto sequences = number_at<int64_t>(index, kCountsAt);
  const auto borders = number_at<int64_t>(index, kCountsAt, 1);
  const Range counts{0, std::ssize(index)};
  check(counts.contains(sequences) && counts.contains(borders), "is cut short or damaged");
  const int64_t offsets_at = kHeaderBytes + sequences * 4;
  const int64_t borders_at = offsets_at + sequences * 8;
  check(borders > 0 && std::ssize(index) >= borders_at + borders * 8, "is cut short");
  require(std::ssize(index) == borders_at + borders * 8, where,
          " is the index of a multimodal corpus, or is damaged. gloam reads only text.");

  int64_t sequence = 0;
  int64_t ids = 0;
  check(number_at<int64_t>(index, borders_at) == 0 && number_at<int64_t>(index, borders_at, borders - 1) == sequences,
        "has sequences that belong to no document");
  for (int64_t border = 1; border < borders; ++border) {
    const auto end = number_at<int64_t>(index, borders_at, border);
    check(sequence <= end && end <= sequences, "has documents out of order");
    const int64_t first = ids;
    for (; sequence < end; ++sequence) {
      const auto length = number_at<int32_t>(index, kHeaderBytes, sequence);
      check(length >= 0 && number_at<int64_t>(index, offsets_at, sequence) == ids * corpus.id_bytes,
            "has sequences that do not follow one another");
      ids += length;
    }
    corpus.documents.push_back({first, ids});
  }
  check(std::cmp_equal(fs::file_size(bin), ids * corpus.id_bytes), "describes a .bin file of another size");
  return corpus;
}

}  // namespace gloam
