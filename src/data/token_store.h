// The tokens of one data file, in a file of their own that is mapped and never loaded.
//
// Format 1, little-endian: for each row its int32 ids and then its labels; the table of rows; the notes, each ended
// by a zero byte; and the trailer.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "base/files.h"

namespace gloam {

inline constexpr int32_t kNoLabel = -100;

// labels[i] is what the model should predict at position i, from the tokens before it.
struct Sample {
  std::span<const int32_t> ids;
  std::span<const int32_t> labels;

  int64_t size() const { return std::ssize(ids); }
  Sample first(int64_t count) const { return {ids.first(count), labels.first(count)}; }

  // Nothing predicts the first token, so its label does not count.
  int64_t labelled() const;
};

class TokenStore {
 public:
  struct Row {
    int64_t offset;  // in tokens
    int64_t length;
    int64_t line;            // in the data file
    int64_t first_labelled;  // the first position after 0 with a label, or `length`
  };

  // Nothing, if the file is missing, damaged, of another format, or was made from something other than `source`.
  static std::optional<TokenStore> open(const fs::path& path, uint64_t source);

  std::span<const Row> rows() const { return rows_; }
  Sample sample(int64_t row) const;
  const std::vector<std::string>& notes() const { return notes_; }

  // Of the tokens and labels.
  uint64_t fingerprint() const { return fingerprint_; }

 private:
  std::shared_ptr<const MappedFile> file_;
  std::span<const int32_t> words_;
  std::span<const Row> rows_;
  std::vector<std::string> notes_;
  uint64_t fingerprint_ = 0;
};

// The store appears under its name only when `finish` has run.
class TokenStoreWriter {
 public:
  TokenStoreWriter(fs::path path, uint64_t source);
  TokenStoreWriter(const TokenStoreWriter&) = delete;
  TokenStoreWriter& operator=(const TokenStoreWriter&) = delete;
  ~TokenStoreWriter();

  void add(Sample sample, int64_t line);
  void add_note(std::string note) { notes_.push_back(std::move(note)); }
  TokenStore finish();

 private:
  fs::path path_;
  fs::path draft_;
  File file_;
  uint64_t source_;
  uint64_t fingerprint_ = 0;
  int64_t tokens_ = 0;
  std::string buffer_;
  std::vector<TokenStore::Row> rows_;
  std::vector<std::string> notes_;
};

}  // namespace gloam
