#include "data/token_cache.h"

#include <sys/stat.h>
#include <unistd.h>

#include <cstdlib>
#include <memory>

#include "base/checksum.h"
#include "base/clock.h"
#include "base/error.h"
#include "base/log.h"
#include "base/machine.h"
#include "base/random.h"
#include "base/version.h"
#include "data/token_rows.h"
#include "formats/checkpoint.h"
#include "formats/text_files.h"

namespace gloam {
namespace {

constexpr uintmax_t kFewTokenRowBytes = uintmax_t{1} << 22U;  // read in about as long as a cache takes to check
constexpr time_t kCoarsestClockSeconds = 2;
constexpr double kSecondsBetweenReports = 30;

// Tokens give their text away. A folder that another user owns stays as it is, and the stores in it are private still.
void keep_private(const fs::path& folder) { chmod(folder.c_str(), S_IRWXU); }

void make_cache_folder(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  keep_private(folder);
  require(!error && access(folder.c_str(), W_OK) == 0, "cannot write the token cache ", folder.string(),
          ". Set GLOAM_CACHE to a folder that you can write.");
}

uint64_t content_fingerprint(const fs::path& file) {
  const MappedFile mapped(file);
  return checksum(mapped, mapped.bytes().size());
}

uint64_t content_fingerprint(const DataFile& data) {
  uint64_t hash = data.documents.empty() ? content_fingerprint(data.path) : 0;
  for (const std::string& document : data.documents) hash = derive(hash, content_fingerprint(fs::path(document)));
  return hash;
}

// What of config.json the worker reads, or transformers when it chooses the tokenizer's class.
Json keys_for_text(const Config& config) {
  Json values = Json::object();
  for (const char* key :
       {"eos_token_id", "model_type", "tokenizer_class", "model_name", "transformers_version", "auto_map"}) {
    values[key] = config.value(key);
  }
  if (config.has("text_config")) values["text_config"] = config.section("text_config").value("eos_token_id");
  return values;
}

// Every write sets a file's change time, and no program can set it back. So an equal stamp spares reading the file,
// unless the last change was so recent that another could fall in the same tick of the file system's clock.
struct Stamp {
  explicit Stamp(const DataFile& data) {
    if (data.documents.empty()) add(data.path);
    for (const std::string& document : data.documents) add(document);
  }

  void add(const fs::path& file) {
    struct stat status{};
    require_system(stat(file.c_str(), &status) == 0, "cannot read the dataset ", file.string());
    value = derive(value, concat(status.st_ino, " ", status.st_size, " ", status.st_mtim.tv_sec, " ",
                                 status.st_mtim.tv_nsec, " ", status.st_ctim.tv_sec, " ", status.st_ctim.tv_nsec));
    vouches = vouches && time(nullptr) - status.st_ctim.tv_sec > kCoarsestClockSeconds;
  }

  uint64_t value = 0;
  bool vouches = true;
};

// In a store that is gone with its mapping.
std::optional<TokenStore> read_uncached(const fs::path& file, int64_t vocabulary, int64_t max_rows) {
  std::string folder = fs::temp_directory_path() / "gloam-XXXXXX";
  require_system(mkdtemp(folder.data()) != nullptr, "cannot make a folder in ", fs::temp_directory_path().string());
  const auto remove = [](const std::string* name) {
    std::error_code ignored;
    fs::remove_all(*name, ignored);
  };
  const std::unique_ptr<const std::string, decltype(remove)> removal(&folder, remove);
  TokenStoreWriter writer(fs::path(folder) / "tokens");
  if (!read_token_rows(writer, file, vocabulary, max_rows)) return std::nullopt;
  return writer.finish({}, Json::object());
}

}  // namespace

TokenCache::TokenCache(Tokenizing settings, TextWorker& worker) : settings_(std::move(settings)), worker_(&worker) {
  keep_private(cache_folder("tokens"));
}

TokenStore TokenCache::tokens_of(const DataFile& data, int64_t max_rows) {
  settings_.options.erase("max-rows");
  if (max_rows < INT64_MAX) settings_.options["max-rows"] = max_rows;
  const fs::path& file = data.path;
  const bool is_one_file = data.documents.empty();
  if (is_one_file && megatron_corpus_at(file)) {
    require(!settings_.options.contains("objective"), file.string(),
            " is a Megatron corpus, which suits --objective sft alone.");
    return TokenStore::of(read_megatron_corpus(file), settings_.vocabulary);
  }
  require(!is_one_file || fs::exists(file), "the dataset ", file.string(), " does not exist.");
  require(!is_one_file || fs::is_regular_file(file), "the dataset ", file.string(),
          " is not a regular file. Save it as one first.");
  const Json& options = settings_.options;
  bool of_token_rows = is_one_file && !options.contains("objective") && !options.contains("columns") &&
                       !options.contains("system") && options.value("bad-rows", "") != "skip" &&
                       starts_with_token_row(file);
  if (of_token_rows && fs::file_size(file) <= kFewTokenRowBytes) {
    if (auto store = read_uncached(file, settings_.vocabulary, max_rows)) return *store;
    of_token_rows = false;
  }
  const fs::path path = path_for(data);
  if (auto store = find(data, path)) return *store;
  return build(data, path, of_token_rows);
}

// A store is named for its use, so that a stale one is replaced and the cache does not grow with every edit of the
// data. The models that a run saves have their base's tokenizer, and so find its stores.
fs::path TokenCache::path_for(const DataFile& data) {
  Json options = settings_.options;
  options["chat-template"] = options.contains("chat-template");
  const fs::path name = data.documents.empty() ? data.path.filename() : fs::path();  // whose suffix says how to read it
  const std::string use = concat(fs::weakly_canonical(fs::absolute(data.path)), name, to_line(options));
  return cache_folder("tokens") / concat(std::hex, derive(tokenizer_fingerprint(), use), ".tokens");
}

uint64_t TokenCache::tokenizer_fingerprint() {
  if (tokenizer_fingerprint_) return *tokenizer_fingerprint_;
  uint64_t hash = derive(settings_.vocabulary, to_line(keys_for_text(read_model_config(settings_.model))));
  for (const fs::path& input : text_files(settings_.model)) {
    hash = derive(derive(hash, input.string()), content_fingerprint(settings_.model / input));
  }
  return tokenizer_fingerprint_.emplace(hash);
}

uint64_t TokenCache::settings_fingerprint() {
  static const uint64_t kWorker = TextWorker::fingerprint();
  return derive(derive(kWorker, tokenizer_fingerprint()), concat(kVersion, to_line(settings_.options)));
}

std::optional<TokenStore> TokenCache::find(const DataFile& data, const fs::path& path) {
  std::optional<TokenStore> store = TokenStore::open(path);
  const auto exists = [](const std::string& library) { return fs::exists(library); };
  if (!store || store->provenance().settings != settings_fingerprint() ||
      !std::ranges::all_of(store->libraries(), exists)) {
    return std::nullopt;
  }
  const Stamp stamp(data);
  if (store->provenance().stamp == stamp.value) return store;
  if (store->provenance().content != content_fingerprint(data)) return std::nullopt;
  if (stamp.vouches) TokenStore::restamp(path, stamp.value);
  return store;
}

TokenStore TokenCache::build(const DataFile& data, const fs::path& path, bool of_token_rows) {
  const fs::path& file = data.path;
  log::info("Tokenizing ", file.string());
  make_cache_folder(path.parent_path());
  const Stamp stamp(data);
  const Provenance provenance{settings_fingerprint(), content_fingerprint(data), stamp.vouches ? stamp.value : 0};
  const auto finish = [&](TokenStoreWriter& writer, const Json& summary) {
    require(Stamp(data).value == stamp.value || content_fingerprint(data) == provenance.content, file.string(),
            " changed while it was being read. Run the command again once the file is whole.");
    return writer.finish(provenance, summary);
  };
  if (of_token_rows) {
    TokenStoreWriter writer(path);
    const int64_t max_rows = settings_.options.value("max-rows", INT64_MAX);
    if (read_token_rows(writer, file, settings_.vocabulary, max_rows)) return finish(writer, Json::object());
  }

  TokenStoreWriter writer(path);
  const Json request{{"op", "tokenize"},
                     {"model", settings_.model.string()},
                     {data.documents.empty() ? "dataset" : "documents",
                      data.documents.empty() ? Json(file.string()) : Json(data.documents)},
                     {"options", settings_.options},
                     {"processes", settings_.processes}};
  Stopwatch since_report;
  const Json result = worker_->request(request, [&](const Json& line) {
    if (line.contains("note")) return writer.add_note(line["note"]);
    const Json& row = line.at("row");
    const RowPlace place{row.at("line"), row.at("number")};
    add_token_row(writer, row, file, place, settings_.vocabulary);
    if (since_report.seconds() < kSecondsBetweenReports) return;
    log::info("  ", counted(place.number, "row"), " so far");
    since_report = Stopwatch();
  });
  return finish(writer, result);
}

}  // namespace gloam
