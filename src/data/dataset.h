// The samples of a run: its files' rows in order, held to the longest length allowed.
#pragma once

#include "data/sample_order.h"
#include "data/sources.h"
#include "data/token_cache.h"

namespace gloam {

enum class Overlong : uint8_t { kTruncate, kDrop, kError };

// What an objective learns from. A pair is two samples, the chosen and then the rejected, and any other is one.
enum class Example : uint8_t { kDemonstration, kPair, kVerdict, kPrompt };

inline const char* noun_of(Example example) {
  if (example == Example::kPair) return "pair";
  return example == Example::kPrompt ? "prompt" : "sample";
}

struct NamedSource {
  std::string name;
  fs::path source;
};

struct DataSettings {
  static constexpr int64_t kUsualLength = 4096;  // of a text's windows, where nothing says otherwise

  std::vector<fs::path> sources;  // each a file, a folder, a glob or a hub id
  DataUse use = DataUse::kTraining;
  Example example = Example::kDemonstration;
  std::vector<double> weights;        // one for each source, or none
  std::optional<int64_t> max_length;  // none for the model's context
  Overlong overlong = Overlong::kError;
  bool text_windows = false;
  Json text_options;  // for the worker
  int64_t processes = 1;
  double held_out_share = 0;
  bool wants_held_out = false;  // as opposed to the rest
  std::vector<NamedSource> eval_sets;

  // The same treatment for the whole of one other source.
  DataSettings applied_to(const fs::path& source) const;
};

class Dataset {
 public:
  // `model` is the folder with the config and the tokenizer. Tells the user what was cut, dropped or left without a
  // label.
  Dataset(const DataSettings& settings, const fs::path& model, int64_t vocabulary, TextWorker& worker);

  // The samples that --eval-share keeps out of this one.
  Dataset held_out() const;

  int64_t size() const { return std::ssize(entries_); }
  Sample sample(int64_t index) const;

  Example example() const { return settings_.example; }
  int64_t samples_per_example() const { return example() == Example::kPair ? 2 : 1; }
  int64_t examples() const { return size() / samples_per_example(); }
  std::vector<Sample> samples_of(std::span<const int64_t> examples) const;

  // Of a sample: see TokenStore::facts.
  Json facts(int64_t index) const { return files_[entries_[index].file].store.facts(entries_[index].row); }

  // Counted without touching the tokens, unless the sample was cut.
  int64_t labelled(int64_t index) const;

  // FILE:LINE
  std::string origin(int64_t index) const;

  // In its file, from 1.
  int64_t row_number(int64_t index) const { return row_of(entries_[index]).place.number; }

  // One for each source, in examples.
  std::vector<MixturePart> parts() const;

  // Those of the files that have conversations, each counted as often as it is drawn: see TokenStore::manner.
  Json manners() const;

  int64_t longest() const { return longest_; }
  // Or prompts, whose answers will have them.
  bool has_labels() const;
  uint64_t fingerprint() const { return fingerprint_; }

 private:
  struct DataFile {
    fs::path path;
    size_t source;
    TokenStore store;
  };

  struct Entry {
    int64_t row;
    int32_t file;
    int32_t start;  // of a window
  };

  struct Census;

  const TokenStore::Row& row_of(const Entry& entry) const { return files_[entry.file].store.rows()[entry.row]; }
  bool is_windowed(const TokenStore::Row& row) const;
  std::string describe_limit() const;
  [[noreturn]] void refuse_overlong(const Entry& entry) const;
  std::string origin_of(const Entry& entry) const;
  void add_row(Entry entry, Census& census);
  void add_example(Entry first, Census& census);
  void report(const fs::path& source, const Census& census) const;
  void set_share_aside();
  void measure();

  DataSettings settings_;
  int64_t most_;    // tokens in a sample
  int64_t window_;  // tokens in a text's window
  std::vector<DataFile> files_;
  std::vector<Entry> entries_;
  std::vector<Entry> set_aside_;
  int64_t longest_ = 0;
  uint64_t fingerprint_ = 0;
};

}  // namespace gloam
