// The samples of a run: its files' rows in order, held to the longest length allowed.
#pragma once

#include "data/sample_order.h"
#include "data/sources.h"
#include "data/token_cache.h"
#include "formats/rope_config.h"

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
  bool holds_out_tails = false;  // of the long texts of a source that has too few rows to give one
  bool wants_held_out = false;   // as opposed to the rest
  std::vector<NamedSource> eval_sets;
  RopeChange rope{};                  // which may extend the model's context
  std::optional<int64_t> max_rows{};  // of each source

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
  int64_t length(int64_t index) const { return entries_[index].length; }

  const DataSettings& settings() const { return settings_; }
  Example example() const { return settings_.example; }
  int64_t samples_per_example() const { return example() == Example::kPair ? 2 : 1; }
  int64_t examples() const { return size() / samples_per_example(); }
  int64_t tokens_of_example(int64_t example) const;
  std::vector<Sample> samples_of(std::span<const int64_t> examples) const;

  // Of a sample: see TokenStore::facts.
  Json facts(int64_t index) const { return files_[entries_[index].file].store.facts(entries_[index].row); }

  // Counted without touching the tokens, unless the sample was cut.
  int64_t labelled(int64_t index) const;

  // FILE:LINE
  std::string origin(int64_t index) const;

  // In its file, from 1.
  int64_t row_number(int64_t index) const { return row_of(entries_[index]).place.number; }

  struct Source {
    std::string name;  // as it was given, and distinct
    Range examples;
  };
  // One of a source's files.
  struct Shard {
    std::shared_ptr<const DataFile> data;
    size_t source;
    TokenStore store;
    uint64_t fingerprint;  // of its tokens, however they are cut into samples, and distinct
    uint64_t name;         // a hash of its name
    uint64_t split = 0;    // one of what decides its held-out share, or 0 without any
    int32_t rows = 0;      // the first so many of its store are in use
    bool gives_tails = false;
    Range examples{};
  };
  const std::vector<Source>& sources() const { return sources_; }
  const std::vector<Shard>& shards() const { return files_; }
  size_t shard_of(int64_t example) const { return entries_[example * samples_per_example()].file; }
  size_t source_of(int64_t example) const { return files_[shard_of(example)].source; }

  // Where each example of a shard lies in its rows, laid end to end. They ascend, and no --max-length moves a token.
  std::vector<Range> spans_of(const Shard& shard) const;

  // One for each source that has a weight, in examples, or one for all.
  std::vector<MixturePart> parts() const;

  // Those of the files that have conversations, each counted as often as it is drawn: see TokenStore::manner.
  Json manners() const;

  int64_t longest() const { return longest_; }
  // Or prompts, whose answers will have them.
  bool has_labels() const;
  uint64_t fingerprint() const { return fingerprint_; }

 private:
  struct Entry {
    int32_t row;
    int32_t file;
    int32_t start = 0;  // of a window
    int32_t length = 0;
  };

  struct Census;

  const TokenStore::Row& row_of(const Entry& entry) const { return files_[entry.file].store.rows()[entry.row]; }
  bool is_text(const TokenStore::Row& row) const;
  int64_t tail_of(const Entry& entry) const;
  std::string describe_limit() const;
  [[noreturn]] void refuse_overlong(const Entry& entry) const;
  std::string origin_of(const Entry& entry) const;
  void add_source(size_t source, TokenCache& cache, TextWorker& worker);
  void add_windows(std::vector<Entry>& entries, Entry entry, Range tokens, Census& census) const;
  void add_row(Entry entry, Census& census);
  void add_example(Entry first, Census& census);
  void report(const fs::path& source, const Census& census) const;
  void set_share_aside();
  void measure();

  DataSettings settings_;
  int64_t most_;    // tokens in a sample
  int64_t window_;  // tokens in a text's window
  std::vector<Shard> files_;
  std::vector<Source> sources_;
  std::vector<Entry> entries_;
  std::vector<Entry> set_aside_;
  int64_t longest_ = 0;
  uint64_t fingerprint_ = 0;
};

}  // namespace gloam
