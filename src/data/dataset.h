// The samples of a run: its files' rows in order, held to the longest length allowed.
#pragma once

#include "data/tokenize.h"

namespace gloam {

enum class Overlong : uint8_t { kTruncate, kDrop, kError };

struct DataSettings {
  std::vector<fs::path> files;
  int64_t max_length;
  Overlong overlong;
  std::string earlier_reasoning;
};

class Dataset {
 public:
  // Tells the user what was cut, dropped or left without a label.
  Dataset(const DataSettings& settings, const fs::path& model, int64_t vocabulary, TextWorker& worker);

  int64_t size() const { return std::ssize(entries_); }
  Sample sample(int64_t index) const;

  // FILE:LINE
  std::string origin(int64_t index) const;

  int64_t longest() const { return longest_; }
  bool has_labels() const { return unlabelled_ < size(); }
  uint64_t fingerprint() const { return fingerprint_; }

 private:
  struct Entry {
    size_t file;
    int64_t row;
  };

  void add_file(const TokenStore& store, const DataSettings& settings);

  std::vector<fs::path> files_;
  std::vector<TokenStore> stores_;
  std::vector<Entry> entries_;
  int64_t max_length_;
  int64_t longest_ = 0;
  int64_t unlabelled_ = 0;
  uint64_t fingerprint_ = 0;
};

}  // namespace gloam
