#include "data/dataset.h"

#include "base/error.h"
#include "base/log.h"
#include "base/random.h"

namespace gloam {

Dataset::Dataset(const DataSettings& settings, const fs::path& model, int64_t vocabulary, TextWorker& worker)
    : files_(settings.files), max_length_(settings.max_length) {
  for (const fs::path& file : files_) {
    add_file(tokenize(file, {model, vocabulary, settings.earlier_reasoning}, worker), settings);
  }
  require(size() > 0, "no sample is left: all are longer than --max-length ", max_length_,
          ". Raise it, or use --overlong truncate.");
}

void Dataset::add_file(const TokenStore& store, const DataSettings& settings) {
  const std::string name = files_[stores_.size()].string();
  const int64_t rows = std::ssize(store.rows());
  require(rows > 0, name, " has no rows.");
  int64_t tokens = 0;
  int64_t overlong = 0;
  int64_t longest_row = 0;
  int64_t unlabelled = 0;
  int64_t labels_cut_off = 0;
  const int64_t first_entry = size();
  for (int64_t index = 0; index < rows; ++index) {
    const TokenStore::Row& row = store.rows()[index];
    longest_row = std::max(longest_row, row.length);
    if (row.length > max_length_) {
      require(settings.overlong != Overlong::kError, name, ":", row.line, ": the sample has ", row.length,
              " tokens, more than --max-length ", max_length_, ". Raise it, or use --overlong truncate or drop.");
      ++overlong;
      if (settings.overlong == Overlong::kDrop) continue;
    }
    const int64_t length = std::min(row.length, max_length_);
    entries_.push_back({stores_.size(), index});
    tokens += length;
    longest_ = std::max(longest_, length);
    if (row.first_labelled >= length) ++unlabelled;
    if (row.first_labelled >= length && row.first_labelled < row.length) ++labels_cut_off;
  }
  unlabelled_ += unlabelled;
  fingerprint_ = derive(fingerprint_, store.fingerprint());
  stores_.push_back(store);

  log::info(name, ": ", counted(size() - first_entry, "sample"), ", ", counted(tokens, "token"));
  for (const std::string& note : store.notes()) log::warning(note);
  const auto share_of_rows = [&](int64_t count) {
    return concat(name, ": ", grouped_digits(count), " of ", counted(rows, "sample"), " (",
                  fixed(100.0 * static_cast<double>(count) / static_cast<double>(rows), 1), "%)");
  };
  if (overlong > 0) {
    log::warning(share_of_rows(overlong), settings.overlong == Overlong::kDrop ? " dropped" : " truncated",
                 " for being longer than --max-length ", max_length_, ". The longest has ", longest_row, " tokens.");
  }
  if (unlabelled > 0) {
    log::warning(share_of_rows(unlabelled), " without a token that carries loss",
                 labels_cut_off > 0 ? concat(", ", labels_cut_off, " of them because of --max-length.") : ".");
  }
}

Sample Dataset::sample(int64_t index) const {
  const Entry entry = entries_.at(index);
  const Sample whole = stores_[entry.file].sample(entry.row);
  return whole.first(std::min(whole.size(), max_length_));
}

std::string Dataset::origin(int64_t index) const {
  const Entry entry = entries_.at(index);
  return concat(files_[entry.file].string(), ":", stores_[entry.file].rows()[entry.row].line);
}

}  // namespace gloam
