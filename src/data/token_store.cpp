#include "data/token_store.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstring>

#include "base/checksum.h"
#include "base/error.h"
#include "base/random.h"

namespace gloam {
namespace {

constexpr uint64_t kFormat = derive(5, "gloam tokens");
constexpr size_t kBufferBytes = size_t{1} << 20U;

struct Trailer {
  uint64_t format = kFormat;
  uint64_t fingerprint = 0;
  uint64_t table_start = 0;
  uint64_t rows = 0;
  uint64_t json_bytes = 0;
  uint64_t checksum = 0;
  Provenance provenance;  // last, so that the file ends with the stamp
};

template <typename Item>
std::string_view bytes_of(std::span<const Item> items) {
  return {reinterpret_cast<const char*>(items.data()), items.size_bytes()};
}

template <typename Item>
std::span<const Item> items_of(std::string_view bytes) {
  return {reinterpret_cast<const Item*>(bytes.data()), bytes.size() / sizeof(Item)};
}

// A corpus may have terabytes, so only a small one is read whole.
uint64_t sampled_checksum(std::string_view bytes) {
  constexpr int64_t kWindows = 4096;
  constexpr int64_t kWindowBytes = 4096;
  uint64_t hash = 0;
  for (int64_t window = 0; window < kWindows; ++window) {
    const Range part = share(std::ssize(bytes), kWindows, window);
    hash = derive(hash, checksum(bytes.substr(part.begin, std::min(part.size(), kWindowBytes))));
  }
  return hash;
}

// Of all that comes before the trailer, and of the trailer but for its stamp, which changes and vouches for itself.
uint64_t checksum_of(const MappedFile& file, size_t body_bytes, Trailer trailer) {
  trailer.checksum = trailer.provenance.stamp = 0;
  return derive(checksum(file, body_bytes), bytes_of<Trailer>({&trailer, 1}));
}

// A new file that only this user can read. Other runs may be building the same store. Its drafts have a folder of their
// own, so that those of killed runs are found, and removed, without listing the whole cache.
fs::path new_draft(const fs::path& store) {
  const fs::path folder = store.native() + ".drafts";
  std::error_code gone;
  for (const fs::path& draft : fs::directory_iterator(folder, gone)) {
    const auto written = fs::last_write_time(draft, gone);
    if (!gone && written < fs::file_time_type::clock::now() - std::chrono::hours(1)) fs::remove(draft, gone);
  }
  while (true) {
    require_system(mkdir(folder.c_str(), S_IRWXU) == 0 || errno == EEXIST, "cannot write ", folder.string());
    std::string name = folder / "XXXXXX";
    const int descriptor = mkstemp(name.data());
    if (descriptor < 0 && errno == ENOENT && !fs::is_symlink(folder)) continue;  // the last run to finish removed it
    require_system(descriptor >= 0, "cannot write ", folder.string());
    close(descriptor);
    return name;
  }
}

}  // namespace

std::string RowPlace::in(const fs::path& file) const {
  const bool shares_line = number > line;  // as the rows of an array without line breaks do
  return concat(file.string(), ":", line, shares_line ? concat(" (row ", number, ")") : "");
}

std::optional<TokenStore> TokenStore::open(const fs::path& path) {
  if (access(path.c_str(), R_OK) != 0 || !fs::is_regular_file(path)) return std::nullopt;
  TokenStore store;
  store.file_ = std::make_shared<const MappedFile>(path);
  const std::string_view bytes = store.file_->bytes();
  Trailer trailer;
  if (bytes.size() < sizeof trailer) return std::nullopt;
  std::memcpy(&trailer, bytes.data() + bytes.size() - sizeof trailer, sizeof trailer);
  if (trailer.format != kFormat ||
      trailer.checksum != checksum_of(*store.file_, bytes.size() - sizeof trailer, trailer)) {
    return std::nullopt;
  }
  store.rows_ = items_of<Row>(bytes.substr(trailer.table_start, trailer.rows * sizeof(Row)));
  const auto summary = Json::parse(bytes.substr(trailer.table_start + store.rows_.size_bytes(), trailer.json_bytes));
  store.notes_ = summary["notes"];
  store.libraries_ = summary.value("libraries", Json::array());
  store.manner_ = summary.value("manner", Json());
  store.provenance_ = trailer.provenance;
  store.fingerprint_ = trailer.fingerprint;
  return store;
}

void TokenStore::restamp(const fs::path& path, uint64_t stamp) {
  if (access(path.c_str(), W_OK) != 0) return;
  const File file(path, O_WRONLY);
  // The time of the last write stays, or runs that have the store mapped would take it for overwritten.
  std::error_code not_ours;
  const fs::file_time_type written = fs::last_write_time(path);
  fs::last_write_time(path, written, not_ours);
  if (not_ours) return;
  file.write_at(file.size() - static_cast<int64_t>(sizeof stamp), bytes_of<uint64_t>({&stamp, 1}));
  fs::last_write_time(path, written);
}

TokenStore TokenStore::of(const MegatronCorpus& corpus, int64_t vocabulary) {
  constexpr int64_t kTriedRows = 256;
  constexpr int64_t kTriedTokens = 1024;
  TokenStore store;
  store.file_ = std::make_shared<const MappedFile>(corpus.path);
  store.fingerprint_ = sampled_checksum(store.file_->bytes());
  std::vector<Row> rows;
  rows.reserve(corpus.documents.size());
  for (int64_t number = 0; const Range document : corpus.documents) {
    ++number;
    if (document.size() > INT32_MAX) {
      fail(corpus.path.string(), ":", number, ": the document has more than 2^31 tokens, which is the limit.");
    }
    store.fingerprint_ = derive(store.fingerprint_, document.end);
    const auto length = static_cast<int32_t>(document.size());
    if (length > 0) {
      rows.push_back({document.begin * corpus.id_bytes, {number, number}, length, 1, length - 1, 0, 0, 0});
    }
  }
  if (const int64_t empty = std::ssize(corpus.documents) - std::ssize(rows); empty > 0) {
    store.notes_.push_back(concat(counted(empty, "empty document"), " left out"));
  }
  store.corpus_ = std::make_shared<const Corpus>(Corpus{corpus.path, corpus.id_bytes, vocabulary, std::move(rows)});
  store.rows_ = store.corpus_->rows;
  // A corpus of another tokenizer should not wait for a late step to be refused.
  for (const Range some : pieces({0, std::ssize(store.rows_)}, std::ssize(store.rows_) / kTriedRows + 1)) {
    store.sample(some.begin, {0, std::min<int64_t>(store.rows_[some.begin].length, kTriedTokens)});
  }
  return store;
}

Sample TokenStore::sample_of_corpus(const Row& row, Range tokens) const {
  const int64_t width = corpus_->id_bytes;
  const std::string_view bytes = file_->bytes().substr(row.offset + tokens.begin * width, tokens.size() * width);
  const auto read = [&]<typename Id>(std::span<const Id> ids) -> Sample {
    const auto stranger = std::ranges::find_if(ids, [&](int64_t id) { return id < 0 || id >= corpus_->vocabulary; });
    if (stranger != ids.end()) {
      fail(row.place.in(corpus_->path), ": the document has the id ", *stranger, ", but the model's ids are from 0 to ",
           corpus_->vocabulary - 1, ". Make the corpus with the model's tokenizer.");
    }
    if constexpr (std::is_same_v<Id, int32_t>) {
      return {ids, ids};
    } else {
      const auto widened = std::make_shared<const std::vector<int32_t>>(ids.begin(), ids.end());
      return {*widened, *widened, {}, widened};
    }
  };
  if (width == sizeof(uint16_t)) return read(items_of<uint16_t>(bytes));
  return width == sizeof(int32_t) ? read(items_of<int32_t>(bytes)) : read(items_of<int64_t>(bytes));
}

Sample TokenStore::sample(int64_t row, Range tokens) const {
  const Row& entry = rows_[row];
  if (corpus_) return sample_of_corpus(entry, tokens);
  const std::span<const int32_t> words = items_of<int32_t>(file_->bytes().substr(entry.offset)).subspan(tokens.begin);
  Sample sample{words.first(tokens.size()), words.subspan(entry.labels, tokens.size())};
  if (entry.weights == 0) return sample;
  const Tensor weights = at::empty({tokens.size()}, at::kFloat);
  std::memcpy(weights.data_ptr(), &words[entry.length + entry.labels], weights.nbytes());
  sample.columns.push_back({kWeightsColumn, weights});
  return sample;
}

Json TokenStore::facts(int64_t row) const {
  const Row& entry = rows_[row];
  const size_t words = static_cast<size_t>(entry.length) + entry.labels + entry.weights;
  return Json::parse(file_->bytes().substr(entry.offset + words * sizeof(int32_t), entry.bytes_of_facts));
}

TokenStoreWriter::TokenStoreWriter(fs::path path)
    : path_(std::move(path)),
      draft_(new_draft(path_)),
      file_(draft_, O_WRONLY),
      table_(draft_.string() + ".rows", O_RDWR | O_CREAT | O_TRUNC) {
  fs::remove(draft_.string() + ".rows");
}

TokenStoreWriter::~TokenStoreWriter() {
  std::error_code already_renamed;
  fs::remove(draft_, already_renamed);
  rmdir(draft_.parent_path().c_str());  // unless another run has a draft there
}

void TokenStoreWriter::add(const Sample& sample, RowPlace place, std::string_view facts) {
  const Tensor column = sample.column(kWeightsColumn);
  const auto weights =
      column.defined() ? std::span(column.const_data_ptr<float>(), column.numel()) : std::span<const float>();
  const std::span<const int32_t> labels =
      sample.labels.first(std::ranges::equal(sample.ids, sample.labels) ? 0 : sample.size());
  unwritten_rows_.push_back({bytes_, place, static_cast<int32_t>(sample.size()),
                             static_cast<int32_t>(sample.first_labelled()), static_cast<int32_t>(sample.labelled()),
                             static_cast<int32_t>(labels.size()), static_cast<int32_t>(weights.size()),
                             static_cast<int32_t>(facts.size())});
  const int64_t before = std::ssize(unwritten_tokens_);
  for (const std::string_view bytes : {bytes_of(sample.ids), bytes_of(sample.labels), bytes_of(weights), facts}) {
    if (!bytes.empty()) fingerprint_ = derive(fingerprint_, bytes);
  }
  for (const std::string_view bytes : {bytes_of(sample.ids), bytes_of(labels), bytes_of(weights), facts}) {
    unwritten_tokens_ += bytes;
  }
  unwritten_tokens_.resize(round_up(std::ssize(unwritten_tokens_), alignof(TokenStore::Row)));
  bytes_ += std::ssize(unwritten_tokens_) - before;
  if (unwritten_tokens_.size() >= kBufferBytes) flush();
}

void TokenStoreWriter::flush() {
  file_.append(unwritten_tokens_);
  table_.append(bytes_of<TokenStore::Row>(unwritten_rows_));
  unwritten_tokens_.clear();
  unwritten_rows_.clear();
}

TokenStore TokenStoreWriter::finish(const Provenance& provenance, Json summary) {
  flush();
  std::string buffer(kBufferBytes, '\0');
  for (int64_t copied = 0; copied < table_.size();) {
    const ssize_t count = pread(table_.descriptor(), buffer.data(), buffer.size(), copied);
    require_system(count > 0, "cannot read the rows of ", draft_.string(), " back");
    file_.append(std::string_view(buffer).substr(0, count));
    copied += count;
  }
  summary["notes"] = notes_;
  const std::string line = to_line(summary);
  Trailer trailer{.fingerprint = fingerprint_,
                  .table_start = static_cast<uint64_t>(bytes_),
                  .rows = table_.size() / sizeof(TokenStore::Row),
                  .json_bytes = line.size(),
                  .provenance = provenance};
  file_.append(line);
  trailer.checksum = checksum_of(MappedFile(draft_), file_.size(), trailer);
  file_.append(bytes_of<Trailer>({&trailer, 1}));
  file_.sync();
  std::optional<TokenStore> store = TokenStore::open(draft_);
  if (!store) fail("cannot read ", draft_.string(), " back");
  fs::rename(draft_, path_);
  return *store;
}

}  // namespace gloam
