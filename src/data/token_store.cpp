#include "data/token_store.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "base/error.h"
#include "base/machine.h"
#include "base/random.h"

namespace gloam {
namespace {

constexpr uint64_t kFormat = derive(1, "gloam tokens");
constexpr size_t kTokenBytes = 2 * sizeof(int32_t);
constexpr size_t kBufferBytes = size_t{1} << 20U;

struct Trailer {
  uint64_t format;
  uint64_t source;
  uint64_t fingerprint;
  uint64_t tokens;
  uint64_t rows;
  uint64_t note_bytes;
};

template <typename Item>
std::string_view bytes_of(std::span<const Item> items) {
  return {reinterpret_cast<const char*>(items.data()), items.size_bytes()};
}

template <typename Item>
std::span<const Item> items_of(std::string_view bytes) {
  return {reinterpret_cast<const Item*>(bytes.data()), bytes.size() / sizeof(Item)};
}

bool is_label(int32_t label) { return label != kNoLabel; }

}  // namespace

int64_t Sample::labelled() const { return std::ranges::count_if(labels.subspan(1), is_label); }

std::optional<TokenStore> TokenStore::open(const fs::path& path, uint64_t source) {
  if (!fs::is_regular_file(path)) return std::nullopt;
  TokenStore store;
  store.file_ = std::make_shared<const MappedFile>(path);
  const std::string_view bytes = store.file_->bytes();
  Trailer trailer{};
  if (bytes.size() < sizeof trailer) return std::nullopt;
  std::memcpy(&trailer, bytes.data() + bytes.size() - sizeof trailer, sizeof trailer);
  const size_t table_start = trailer.tokens * kTokenBytes;
  const size_t notes_start = table_start + trailer.rows * sizeof(Row);
  if (trailer.format != kFormat || trailer.source != source ||
      notes_start + trailer.note_bytes + sizeof trailer != bytes.size()) {
    return std::nullopt;
  }
  store.words_ = items_of<int32_t>(bytes.substr(0, table_start));
  store.rows_ = items_of<Row>(bytes.substr(table_start, notes_start - table_start));
  store.notes_ = split(bytes.substr(notes_start, trailer.note_bytes), '\0');
  store.notes_.pop_back();
  store.fingerprint_ = trailer.fingerprint;
  return store;
}

Sample TokenStore::sample(int64_t row) const {
  const Row& entry = rows_[row];
  return {words_.subspan(2 * entry.offset, entry.length),
          words_.subspan(2 * entry.offset + entry.length, entry.length)};
}

TokenStoreWriter::TokenStoreWriter(fs::path path, uint64_t source)
    : path_(std::move(path)),
      draft_(concat(path_.string(), ".", host_name(), "-", getpid())),  // other runs may be building the same store
      file_(draft_, O_WRONLY | O_CREAT | O_TRUNC),
      source_(source) {}

TokenStoreWriter::~TokenStoreWriter() {
  std::error_code already_renamed;
  fs::remove(draft_, already_renamed);
}

void TokenStoreWriter::add(Sample sample, int64_t line) {
  const auto first_labelled = std::ranges::find_if(sample.labels.subspan(1), is_label) - sample.labels.begin();
  rows_.push_back({tokens_, sample.size(), line, first_labelled});
  tokens_ += sample.size();
  for (const std::string_view bytes : {bytes_of(sample.ids), bytes_of(sample.labels)}) {
    fingerprint_ = derive(fingerprint_, bytes);
    buffer_ += bytes;
  }
  if (buffer_.size() < kBufferBytes) return;
  file_.append(buffer_);
  buffer_.clear();
}

TokenStore TokenStoreWriter::finish() {
  std::string notes;
  for (const std::string& note : notes_) notes += note + '\0';
  const Trailer trailer{kFormat, source_, fingerprint_, static_cast<uint64_t>(tokens_), rows_.size(), notes.size()};
  file_.append(buffer_);
  file_.append(bytes_of<TokenStore::Row>(rows_));
  file_.append(notes);
  file_.append(bytes_of<Trailer>({&trailer, 1}));
  file_.sync();
  std::optional<TokenStore> store = TokenStore::open(draft_, source_);
  if (!store) fail("cannot read ", draft_.string(), " back");
  fs::rename(draft_, path_);
  return *store;
}

}  // namespace gloam
