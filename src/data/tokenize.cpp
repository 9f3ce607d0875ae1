#include "data/tokenize.h"

#include <unistd.h>

#include <set>

#include "base/error.h"
#include "base/log.h"
#include "base/machine.h"
#include "base/random.h"
#include "base/version.h"
#include "formats/checkpoint.h"

namespace gloam {
namespace {

std::vector<int32_t> read_tokens(const Json& row, const std::string& key, int64_t vocabulary,
                                 const std::string& where) {
  const Json& list = row.at(key);
  require(list.is_array() && !list.empty(), where, ": ", key, " is ", excerpt(list),
          ", but must be a list of token ids.");
  std::vector<int32_t> tokens;
  tokens.reserve(list.size());
  for (const Json& token : list) {
    const bool in_vocabulary = token.is_number_unsigned() && token.get<uint64_t>() < static_cast<uint64_t>(vocabulary);
    if (!in_vocabulary && (key != "labels" || token.is_number_unsigned() || token != kNoLabel)) {
      fail(where, ": ", key, "[", tokens.size(), "] is ", excerpt(token),
           ", but the model's ids are whole numbers from 0 to ", vocabulary - 1,
           key == "labels" ? ", and -100 carries no loss." : ".");
    }
    tokens.push_back(token.get<int32_t>());
  }
  return tokens;
}

bool has(const Json& row, const char* key) { return row.contains(key) && !row[key].is_null(); }

// The one check of token rows, whether they come from the user's file or from the worker.
void add_row(TokenStoreWriter& store, const Json& row, const fs::path& file, int64_t line, int64_t vocabulary) {
  const std::string where = concat(file.string(), ":", line);
  const std::vector<int32_t> ids = read_tokens(row, "input_ids", vocabulary, where);
  const std::vector<int32_t> labels = has(row, "labels") ? read_tokens(row, "labels", vocabulary, where) : ids;
  require(labels.size() == ids.size(), where, ": there are ", ids.size(), " input_ids but ", labels.size(),
          " labels. They must line up, as in transformers.");
  const Json mask = row.value("attention_mask", Json());
  require(mask.is_null() || mask == Json(std::vector<int>(ids.size(), 1)), where,
          ": attention_mask must be 1 for every token. gloam packs samples itself, so remove the padding.");
  store.add({ids, labels}, line);
}

// Nothing, if some row needs the tokenizer.
std::optional<TokenStore> read_token_rows(const fs::path& file, std::string_view content, int64_t vocabulary) {
  static int serial = 0;
  const fs::path path = fs::temp_directory_path() / concat("gloam-", getpid(), "-", serial++, ".tokens");
  TokenStoreWriter writer(path, 0);
  std::set<std::string> unused_keys;
  for (int64_t line = 1; !content.empty(); ++line) {
    const std::string_view text = content.substr(0, content.find('\n'));
    content.remove_prefix(std::min(text.size() + 1, content.size()));
    if (text.find_first_not_of(" \t\r") == std::string_view::npos) continue;
    if (line == 1 && text.find("input_ids") == std::string_view::npos) return std::nullopt;
    const Json row = parse_object(text, concat(file.string(), ":", line));
    if (!has(row, "input_ids") || has(row, "messages") || has(row, "text")) return std::nullopt;
    add_row(writer, row, file, line, vocabulary);
    for (const auto& item : row.items()) unused_keys.insert(item.key());
  }
  for (const char* key : {"input_ids", "labels", "attention_mask"}) unused_keys.erase(key);
  if (!unused_keys.empty()) {
    writer.add_note(concat(file.string(), ": these keys are not used: ", join(unused_keys), "."));
  }
  TokenStore store = writer.finish();
  fs::remove(path);  // the mapping outlives the name
  return store;
}

fs::path cache_folder() {
  if (const auto chosen = environment("GLOAM_CACHE")) return fs::path(*chosen) / "tokens";
  const fs::path home = environment("HOME").value_or(fs::temp_directory_path());
  return fs::path(environment("XDG_CACHE_HOME").value_or(home / ".cache")) / "gloam" / "tokens";
}

// A store is named for its use, so that a stale one is replaced and the cache does not grow with every edit.
fs::path cache_path(const fs::path& file, const Tokenizing& settings) {
  std::error_code error;
  fs::create_directories(cache_folder(), error);
  require(!error, "cannot create the token cache ", cache_folder().string(), ": ", error.message(),
          ". Set GLOAM_CACHE to a folder that you can write.");
  const std::string use = concat(fs::canonical(file), fs::canonical(settings.model), settings.earlier_reasoning);
  return cache_folder() / concat(std::hex, derive(0, use), ".tokens");
}

uint64_t source_fingerprint(const fs::path& file, std::string_view content, const Tokenizing& settings) {
  uint64_t hash =
      derive(TextWorker::fingerprint(), concat(kVersion, file, settings.vocabulary, settings.earlier_reasoning));
  std::vector<fs::path> inputs = text_files(settings.model);
  inputs.emplace_back("config.json");  // it names the end tokens
  for (const fs::path& input : inputs) hash = derive(derive(hash, input.string()), read_file(settings.model / input));
  return derive(hash, content);
}

}  // namespace

TokenStore tokenize(const fs::path& file, const Tokenizing& settings, TextWorker& worker) {
  require(fs::exists(file), "the dataset ", file.string(), " does not exist.");
  require(fs::is_regular_file(file), "the dataset ", file.string(),
          " is not a regular file. --dataset wants a JSON Lines file.");
  const MappedFile mapped(file);
  if (auto store = read_token_rows(file, mapped.bytes(), settings.vocabulary)) return *store;

  const fs::path path = cache_path(file, settings);
  const uint64_t source = source_fingerprint(file, mapped.bytes(), settings);
  if (auto store = TokenStore::open(path, source)) return *store;

  log::info("Tokenizing ", file.string());
  TokenStoreWriter writer(path, source);
  const Json request{{"op", "tokenize"},
                     {"model", settings.model.string()},
                     {"dataset", file.string()},
                     {"reasoning", settings.earlier_reasoning}};
  worker.request(request, [&](const Json& line) {
    if (line.contains("note")) return writer.add_note(line["note"]);
    add_row(writer, line.at("row"), file, line["row"].at("line"), settings.vocabulary);
  });
  return writer.finish();
}

}  // namespace gloam
