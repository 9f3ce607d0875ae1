#include "data/token_store.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "base/error.h"
#include "base/json.h"
#include "base/machine.h"
#include "base/random.h"

namespace gloam {
namespace {

constexpr uint64_t kFormat = derive(2, "gloam tokens");
constexpr size_t kTokenBytes = 2 * sizeof(int32_t);
constexpr size_t kBufferBytes = size_t{1} << 20U;

struct Trailer {
  uint64_t format = kFormat;
  uint64_t fingerprint = 0;
  uint64_t tokens = 0;
  uint64_t rows = 0;
  uint64_t json_bytes = 0;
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

bool is_label(int32_t label) { return label != kNoLabel; }

bool has_texts(const nlohmann::json& facts, const char* key) {
  return facts.contains(key) && facts[key].is_array() && std::ranges::all_of(facts[key], &nlohmann::json::is_string);
}

bool follow_each_other(std::span<const TokenStore::Row> rows, int64_t tokens) {
  int64_t offset = 0;
  for (const TokenStore::Row& row : rows) {
    if (row.offset != offset || row.length < 1) return false;
    offset += row.length;
  }
  return offset == tokens;
}

}  // namespace

int64_t Sample::labelled() const { return std::ranges::count_if(labels.subspan(1), is_label); }

std::string RowPlace::in(const fs::path& file) const {
  const bool shares_line = number > line;  // as the rows of an array without line breaks do
  return concat(file.string(), ":", line, shares_line ? concat(" (row ", number, ")") : "");
}

std::optional<TokenStore> TokenStore::open(const fs::path& path) {
  if (!fs::is_regular_file(path)) return std::nullopt;
  TokenStore store;
  store.file_ = std::make_shared<const MappedFile>(path);
  const std::string_view bytes = store.file_->bytes();
  Trailer trailer;
  if (bytes.size() < sizeof trailer) return std::nullopt;
  std::memcpy(&trailer, bytes.data() + bytes.size() - sizeof trailer, sizeof trailer);
  if (trailer.format != kFormat || std::max({trailer.tokens, trailer.rows, trailer.json_bytes}) > bytes.size()) {
    return std::nullopt;
  }
  const size_t table_start = trailer.tokens * kTokenBytes;
  const size_t json_start = table_start + trailer.rows * sizeof(Row);
  if (json_start + trailer.json_bytes + sizeof trailer != bytes.size()) return std::nullopt;
  store.words_ = items_of<int32_t>(bytes.substr(0, table_start));
  store.rows_ = items_of<Row>(bytes.substr(table_start, json_start - table_start));
  const auto facts =
      nlohmann::json::parse(bytes.substr(json_start, trailer.json_bytes), nullptr, /*allow_exceptions=*/false);
  if (!has_texts(facts, "notes") || !has_texts(facts, "libraries") ||
      !follow_each_other(store.rows_, static_cast<int64_t>(trailer.tokens))) {
    return std::nullopt;
  }
  store.notes_ = facts["notes"];
  store.libraries_ = facts["libraries"];
  store.provenance_ = trailer.provenance;
  store.fingerprint_ = trailer.fingerprint;
  return store;
}

void TokenStore::restamp(const fs::path& path, uint64_t stamp) {
  if (access(path.c_str(), W_OK) != 0) return;
  const File file(path, O_WRONLY);
  file.write_at(file.size() - static_cast<int64_t>(sizeof stamp), bytes_of<uint64_t>({&stamp, 1}));
}

Sample TokenStore::sample(int64_t row) const {
  const Row& entry = rows_[row];
  return {words_.subspan(2 * entry.offset, entry.length),
          words_.subspan(2 * entry.offset + entry.length, entry.length)};
}

TokenStoreWriter::TokenStoreWriter(fs::path path)
    : path_(std::move(path)),
      draft_(concat(path_.string(), ".", host_name(), "-", getpid())),  // other runs may be building the same store
      file_(draft_, O_WRONLY | O_CREAT | O_TRUNC),
      table_(draft_.string() + ".rows", O_RDWR | O_CREAT | O_TRUNC) {
  fs::remove(draft_.string() + ".rows");
}

TokenStoreWriter::~TokenStoreWriter() {
  std::error_code already_renamed;
  fs::remove(draft_, already_renamed);
}

void TokenStoreWriter::add(Sample sample, RowPlace place) {
  const auto first_labelled = std::ranges::find_if(sample.labels.subspan(1), is_label) - sample.labels.begin();
  unwritten_rows_.push_back(
      {tokens_, place, static_cast<int32_t>(sample.size()), static_cast<int32_t>(first_labelled), sample.labelled()});
  tokens_ += sample.size();
  for (const std::string_view bytes : {bytes_of(sample.ids), bytes_of(sample.labels)}) {
    fingerprint_ = derive(fingerprint_, bytes);
    unwritten_tokens_ += bytes;
  }
  if (unwritten_tokens_.size() >= kBufferBytes) flush();
}

void TokenStoreWriter::flush() {
  file_.append(unwritten_tokens_);
  table_.append(bytes_of<TokenStore::Row>(unwritten_rows_));
  unwritten_tokens_.clear();
  unwritten_rows_.clear();
}

TokenStore TokenStoreWriter::finish(const Provenance& provenance, const std::vector<std::string>& libraries) {
  flush();
  std::string buffer(kBufferBytes, '\0');
  for (int64_t copied = 0; copied < table_.size();) {
    const ssize_t count = pread(table_.descriptor(), buffer.data(), buffer.size(), copied);
    require_system(count > 0, "cannot read the rows of ", draft_.string(), " back");
    file_.append(std::string_view(buffer).substr(0, count));
    copied += count;
  }
  const std::string facts = to_line({{"notes", notes_}, {"libraries", libraries}});
  const Trailer trailer{.fingerprint = fingerprint_,
                        .tokens = static_cast<uint64_t>(tokens_),
                        .rows = table_.size() / sizeof(TokenStore::Row),
                        .json_bytes = facts.size(),
                        .provenance = provenance};
  file_.append(facts);
  file_.append(bytes_of<Trailer>({&trailer, 1}));
  file_.sync();
  std::optional<TokenStore> store = TokenStore::open(draft_);
  if (!store) fail("cannot read ", draft_.string(), " back");
  fs::rename(draft_, path_);
  return *store;
}

}  // namespace gloam
