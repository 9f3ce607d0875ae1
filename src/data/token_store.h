// The tokens of one data file, in a file of their own that is mapped and never loaded.
//
// Format 5, little-endian: for each row its int32 ids, its labels unless they are those, any float32 weights and any
// facts in JSON, padded to 8 bytes; the table of rows; a JSON object with the notes and the worker's result; and the
// trailer, with a checksum of it all. Only the user who made it can read it.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "base/json.h"
#include "data/batch.h"
#include "formats/megatron.h"

namespace gloam {

// Where a sample came from. One row of a data file may give several samples, and one line may hold several rows.
struct RowPlace {
  int64_t line;
  int64_t number;

  // FILE:LINE
  std::string in(const fs::path& file) const;
};

// Fingerprints of what a store was made from.
struct Provenance {
  uint64_t settings = 0;  // the tokenizer, the template, the options and gloam itself
  uint64_t content = 0;   // the data file's bytes
  uint64_t stamp = 0;     // its inode and times, if they vouch for `content`
};

class TokenStore {
 public:
  struct Row {
    int64_t offset;  // in bytes
    RowPlace place;
    int32_t length;
    int32_t first_labelled;  // the first position after 0 with a label, or `length`
    int32_t labelled;
    int32_t labels;   // as many as tokens, or none
    int32_t weights;  // as many as tokens, or none
    int32_t bytes_of_facts;
  };

  // Reads the file through. Nothing, if it is missing, damaged or of another format.
  static std::optional<TokenStore> open(const fs::path& path);

  // A Megatron corpus serves as it is. Each sample's ids are checked as it is read.
  static TokenStore of(const MegatronCorpus& corpus, int64_t vocabulary);

  // Records another stamp in the store's file, if that can be written.
  static void restamp(const fs::path& path, uint64_t stamp);

  std::span<const Row> rows() const { return rows_; }
  Sample sample(int64_t row, Range tokens) const;
  // What an objective needs beside the tokens, such as a prompt's other columns.
  Json facts(int64_t row) const;
  const Provenance& provenance() const { return provenance_; }
  const std::vector<std::string>& notes() const { return notes_; }

  // Paths that hold the versions of the libraries that made the tokens, and that an upgrade removes.
  const std::vector<std::string>& libraries() const { return libraries_; }

  // How its conversations are held: see python/gloam_worker/manner.py. Null if it has none.
  const Json& manner() const { return manner_; }

  // Of all that the rows hold.
  uint64_t fingerprint() const { return fingerprint_; }

 private:
  struct Corpus {
    fs::path path;
    int64_t id_bytes;
    int64_t vocabulary;
    std::vector<Row> rows;
  };

  Sample sample_of_corpus(const Row& row, Range tokens) const;

  std::shared_ptr<const MappedFile> file_;
  std::shared_ptr<const Corpus> corpus_;  // null for a file of ours
  std::span<const Row> rows_;
  Provenance provenance_;
  std::vector<std::string> notes_;
  std::vector<std::string> libraries_;
  Json manner_;
  uint64_t fingerprint_ = 0;
};

// Its memory does not grow with the rows. The store appears under its name only when `finish` has run.
class TokenStoreWriter {
 public:
  explicit TokenStoreWriter(fs::path path);
  TokenStoreWriter(const TokenStoreWriter&) = delete;
  TokenStoreWriter& operator=(const TokenStoreWriter&) = delete;
  ~TokenStoreWriter();

  void add(const Sample& sample, RowPlace place, std::string_view facts);
  void add_note(std::string note) { notes_.push_back(std::move(note)); }
  // `summary` is an object, which may have the `libraries` and the `manner`.
  TokenStore finish(const Provenance& provenance, Json summary);

 private:
  void flush();

  fs::path path_;
  fs::path draft_;
  File file_;
  File table_;  // has no name
  uint64_t fingerprint_ = 0;
  int64_t bytes_ = 0;  // of the rows so far
  std::string unwritten_tokens_;
  std::vector<TokenStore::Row> unwritten_rows_;
  std::vector<std::string> notes_;
};

}  // namespace gloam
