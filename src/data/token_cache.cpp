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

// Every write sets a file's change time, and no program can set it back. So an equal stamp spares reading the file,
// unless the last change was so recent that another could fall in the same tick of the file system's clock.
struct Stamp {
  explicit Stamp(const fs::path& file) {
    struct stat status{};
    require_system(stat(file.c_str(), &status) == 0, "cannot read the dataset ", file.string());
    value = derive(0, concat(status.st_ino, " ", status.st_size, " ", status.st_mtim.tv_sec, " ",
                             status.st_mtim.tv_nsec, " ", status.st_ctim.tv_sec, " ", status.st_ctim.tv_nsec));
    vouches = time(nullptr) - status.st_ctim.tv_sec > kCoarsestClockSeconds;
  }

  uint64_t value = 0;
  bool vouches = false;
};

// In a store that is gone with its mapping.
std::optional<TokenStore> read_uncached(const fs::path& file, int64_t vocabulary) {
  std::string folder = fs::temp_directory_path() / "gloam-XXXXXX";
  require_system(mkdtemp(folder.data()) != nullptr, "cannot make a folder in ", fs::temp_directory_path().string());
  const auto remove = [](const std::string* name) {
    std::error_code ignored;
    fs::remove_all(*name, ignored);
  };
  const std::unique_ptr<const std::string, decltype(remove)> removal(&folder, remove);
  TokenStoreWriter writer(fs::path(folder) / "tokens");
  if (!read_token_rows(writer, file, vocabulary)) return std::nullopt;
  return writer.finish({}, Json::object());
}

}  // namespace

TokenCache::TokenCache(Tokenizing settings, TextWorker& worker) : settings_(std::move(settings)), worker_(&worker) {
  keep_private(cache_folder("tokens"));
}

TokenStore TokenCache::tokens_of(const fs::path& file) {
  require(fs::exists(file), "the dataset ", file.string(), " does not exist.");
  require(fs::is_regular_file(file), "the dataset ", file.string(), " is not a regular file. Save it as one first.");
  const Json& options = settings_.options;
  bool of_token_rows = !options.contains("objective") && !options.contains("columns") &&
                       options.value("bad-rows", "") != "skip" && starts_with_token_row(file);
  if (of_token_rows && fs::file_size(file) <= kFewTokenRowBytes) {
    if (auto store = read_uncached(file, settings_.vocabulary)) return *store;
    of_token_rows = false;
  }
  const fs::path path = path_for(file);
  if (auto store = find(file, path)) return *store;
  return build(file, path, of_token_rows);
}

// A store is named for its use, so that a stale one is replaced and the cache does not grow with every edit.
fs::path TokenCache::path_for(const fs::path& file) const {
  Json options = settings_.options;
  options["chat-template"] = options.contains("chat-template");
  const std::string use =
      concat(fs::canonical(file), file.filename(), fs::canonical(settings_.model), to_line(options));
  return cache_folder("tokens") / concat(std::hex, derive(0, use), ".tokens");
}

uint64_t TokenCache::settings_fingerprint() {
  if (settings_fingerprint_) return *settings_fingerprint_;
  uint64_t hash = derive(TextWorker::fingerprint(), concat(kVersion, settings_.vocabulary, to_line(settings_.options)));
  std::vector<fs::path> inputs = text_files(settings_.model);
  inputs.emplace_back("config.json");  // it names the end tokens
  for (const fs::path& input : inputs) {
    hash = derive(derive(hash, input.string()), content_fingerprint(settings_.model / input));
  }
  return settings_fingerprint_.emplace(hash);
}

std::optional<TokenStore> TokenCache::find(const fs::path& file, const fs::path& path) {
  std::optional<TokenStore> store = TokenStore::open(path);
  const auto exists = [](const std::string& library) { return fs::exists(library); };
  if (!store || store->provenance().settings != settings_fingerprint() ||
      !std::ranges::all_of(store->libraries(), exists)) {
    return std::nullopt;
  }
  const Stamp stamp(file);
  if (store->provenance().stamp == stamp.value) return store;
  if (store->provenance().content != content_fingerprint(file)) return std::nullopt;
  if (stamp.vouches) TokenStore::restamp(path, stamp.value);
  return store;
}

TokenStore TokenCache::build(const fs::path& file, const fs::path& path, bool of_token_rows) {
  log::info("Tokenizing ", file.string());
  make_cache_folder(path.parent_path());
  const Stamp stamp(file);
  const Provenance provenance{settings_fingerprint(), content_fingerprint(file), stamp.vouches ? stamp.value : 0};
  const auto finish = [&](TokenStoreWriter& writer, const Json& summary) {
    require(Stamp(file).value == stamp.value || content_fingerprint(file) == provenance.content, file.string(),
            " changed while it was being read. Run the command again once the file is whole.");
    return writer.finish(provenance, summary);
  };
  if (of_token_rows) {
    TokenStoreWriter writer(path);
    if (read_token_rows(writer, file, settings_.vocabulary)) return finish(writer, Json::object());
  }

  TokenStoreWriter writer(path);
  const Json request{{"op", "tokenize"},
                     {"model", settings_.model.string()},
                     {"dataset", file.string()},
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
