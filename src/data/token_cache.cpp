#include "data/token_cache.h"

#include <sys/stat.h>
#include <unistd.h>

#include <chrono>

#include "base/clock.h"
#include "base/error.h"
#include "base/log.h"
#include "base/machine.h"
#include "base/random.h"
#include "base/version.h"
#include "data/token_rows.h"
#include "formats/checkpoint.h"

namespace gloam {
namespace {

using namespace std::chrono_literals;

constexpr size_t kBlockBytes = size_t{1} << 22U;
constexpr uintmax_t kFewTokenRowBytes = uintmax_t{1} << 22U;  // read in about as long as a cache takes to check
constexpr time_t kCoarsestClockSeconds = 2;
constexpr double kSecondsBetweenReports = 30;

fs::path cache_folder() {
  if (const auto chosen = environment("GLOAM_CACHE")) return fs::path(*chosen) / "tokens";
  const fs::path home = environment("HOME").value_or(fs::temp_directory_path());
  return fs::path(environment("XDG_CACHE_HOME").value_or(home / ".cache")) / "gloam" / "tokens";
}

// Also removes the drafts that killed runs left of this store.
void make_room_for(const fs::path& path) {
  std::error_code error;
  fs::create_directories(path.parent_path(), error);
  require(!error && access(path.parent_path().c_str(), W_OK) == 0, "cannot write the token cache ",
          path.parent_path().string(), ". Set GLOAM_CACHE to a folder that you can write.");
  for (const fs::path& entry : list_folder(path.parent_path())) {
    const bool is_draft = entry.native().starts_with(path.native() + ".");
    if (is_draft && fs::last_write_time(entry, error) < fs::file_time_type::clock::now() - 1h) fs::remove(entry, error);
  }
}

uint64_t content_fingerprint(const fs::path& file) {
  const MappedFile mapped(file);
  uint64_t hash = 0;
  for (size_t at = 0; at < mapped.bytes().size(); at += kBlockBytes) {
    const std::string_view block = mapped.bytes().substr(at, kBlockBytes);
    hash = derive(hash, block);
    mapped.release(block);
  }
  return hash;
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
  const fs::path path = fs::temp_directory_path() / concat("gloam-", getpid(), ".tokens");
  TokenStoreWriter writer(path);
  if (!read_token_rows(writer, file, vocabulary)) return std::nullopt;
  TokenStore store = writer.finish({}, {});
  fs::remove(path);
  return store;
}

}  // namespace

TokenStore TokenCache::tokens_of(const fs::path& file) {
  require(fs::exists(file), "the dataset ", file.string(), " does not exist.");
  require(fs::is_regular_file(file), "the dataset ", file.string(), " is not a regular file. Save it as one first.");
  const Json& options = settings_.options;
  bool of_token_rows =
      !options.contains("columns") && options.value("bad-rows", "") != "skip" && starts_with_token_row(file);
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
  return cache_folder() / concat(std::hex, derive(0, use), ".tokens");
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
  make_room_for(path);
  const Stamp stamp(file);
  const Provenance provenance{settings_fingerprint(), content_fingerprint(file), stamp.vouches ? stamp.value : 0};
  const auto finish = [&](TokenStoreWriter& writer, const std::vector<std::string>& libraries) {
    require(Stamp(file).value == stamp.value || content_fingerprint(file) == provenance.content, file.string(),
            " changed while it was being read. Run the command again once the file is whole.");
    return writer.finish(provenance, libraries);
  };
  if (of_token_rows) {
    if (TokenStoreWriter writer(path); read_token_rows(writer, file, settings_.vocabulary)) return finish(writer, {});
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
  return finish(writer, result.at("libraries"));
}

}  // namespace gloam
