#include "data/sources.h"

#include <glob.h>

#include <algorithm>
#include <map>
#include <regex>

#include "base/error.h"
#include "base/log.h"
#include "data/token_rows.h"
#include "formats/megatron.h"

namespace gloam {
namespace {

// What comes before and after the colon of FOLDER:SPLIT or org/name:SUBSET/SPLIT.
std::pair<fs::path, std::string> place_and_choice(const fs::path& source) {
  const std::string& text = source.native();
  const size_t colon = text.rfind(':');
  if (colon == std::string::npos || fs::exists(source)) return {source, ""};
  return {text.substr(0, colon), text.substr(colon + 1)};
}

bool has_data_suffix(const fs::path& path) {
  static const std::regex kFile(R"(\.(jsonl|ndjson|json|csv|tsv|txt|parquet|arrow|gz|zst|xz|bz2|bin|idx)$)",
                                std::regex::icase);
  return std::regex_search(path.native(), kFile);
}

bool is_hub_id(const fs::path& place) {
  static const std::regex kId(R"(\w[\w.-]{0,99}/\w[\w.-]{0,99})");
  return std::regex_match(place.native(), kId) && !has_data_suffix(place) && !fs::exists(place);
}

bool is_pattern(const fs::path& source) {
  return source.string().find_first_of("*?[{") != std::string::npos && !fs::exists(source);
}

std::vector<fs::path> matches_of(const fs::path& pattern) {
  glob_t found{};
  // NOLINTNEXTLINE(concurrency-mt-unsafe): nothing changes the environment or the locale
  const int status = glob(pattern.c_str(), GLOB_BRACE, nullptr, &found);
  std::vector<fs::path> matches(found.gl_pathv, found.gl_pathv + (status == 0 ? found.gl_pathc : 0));
  globfree(&found);
  return matches;
}

// Hidden files and folders, such as .git, are no part of a dataset.
std::vector<fs::path> files_below(const fs::path& folder) {
  std::vector<fs::path> files;
  for (fs::recursive_directory_iterator entry(folder, fs::directory_options::follow_directory_symlink), end;
       entry != end; ++entry) {
    if (entry->path().filename().string().starts_with('.')) {
      entry.disable_recursion_pending();
    } else if (!entry->is_directory()) {
      files.push_back(entry->path());
    }
  }
  std::ranges::sort(files);
  return files;
}

// `place` is a folder or a hub id. Returns the `files`, and whether they are `documents`.
Json files_of_split(const fs::path& place, const std::string& choice, DataUse use, TextWorker& worker) {
  static const std::map<DataUse, std::vector<std::string>> kDefaults = {
      {DataUse::kTraining, {"train"}},
      {DataUse::kMeasuring, {"train", "validation", "test"}},
      {DataUse::kValidation, {"validation", "test", "train"}},
      {DataUse::kHeldOut, {"validation", "test"}}};
  Json request{{"op", "split"}, {"source", place.string()}, {"choice", choice}, {"defaults", kDefaults.at(use)}};
  if (fs::is_directory(place)) {
    request["names"] = Json::array();
    for (const fs::path& file : files_below(place)) request["names"].push_back(file.lexically_relative(place).string());
  }
  return worker.request(request);
}

std::vector<fs::path> paths_named_by(const fs::path& source) {
  if (is_pattern(source)) return matches_of(source);
  return fs::exists(source) || fs::is_symlink(source) ? std::vector{source} : std::vector<fs::path>();
}

std::vector<DataFile> data_files_of(const fs::path& source, const Json& found) {
  const std::vector<std::string> names = found.at("files");
  if (found.value("documents", false)) return {{source, names}};
  std::vector<DataFile> files;
  files.reserve(names.size());
  for (const std::string& name : names) files.push_back({name});
  return files;
}

}  // namespace

DataUse use_as_eval_set(const fs::path& source, const std::vector<fs::path>& trained_on) {
  const auto draws_on_it = [&](const fs::path& other) { return lies_within(place_and_choice(other).first, source); };
  return std::ranges::any_of(trained_on, draws_on_it) ? DataUse::kHeldOut : DataUse::kValidation;
}

std::vector<DataFile> find_data_files(const fs::path& source, TextWorker& worker, DataUse use) {
  if (const std::optional<fs::path> corpus = megatron_corpus_at(source)) return {{*corpus}};
  if (const auto [place, choice] = place_and_choice(source); fs::is_directory(place) || is_hub_id(place)) {
    return data_files_of(place, files_of_split(place, choice, use, worker));
  }
  const std::vector<fs::path> matches = paths_named_by(source);
  require(!matches.empty(), "the dataset ", source.string(),
          is_pattern(source) ? " matches no file." : " does not exist.");
  std::vector<std::string> files;
  for (const fs::path& match : matches) {
    if (fs::is_directory(match)) {
      for (const Json& file : Json(files_of_split(match, "", use, worker)["files"])) files.push_back(file);
    } else if (const fs::path file = megatron_corpus_at(match).value_or(match); files.empty() || files.back() != file) {
      files.push_back(file);  // a corpus may match by both of its files
    }
  }
  Json found{{"files", files}};
  const fs::path first = files.front();
  if (matches.size() > 1 || (!has_data_suffix(first) && fs::is_regular_file(first) && !starts_with_token_row(first))) {
    found.update(worker.request({{"op", "unmixed"}, {"source", source.string()}, {"files", files}}));
  }
  if (matches.size() > 1 && !found.contains("documents")) log::info(source.string(), " is ", list_some(files), ".");
  return data_files_of(source, found);
}

}  // namespace gloam
