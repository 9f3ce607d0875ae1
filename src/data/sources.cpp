#include "data/sources.h"

#include <glob.h>

#include <algorithm>
#include <regex>

#include "base/error.h"
#include "base/log.h"

namespace gloam {
namespace {

// python/gloam_worker/hub_datasets.py has the same rules for a repository's files.
bool is_data_file(const fs::path& file) {
  static const std::regex kData(R"(\.(jsonl|ndjson|json|csv|tsv|txt|parquet)(\.gz)?$)", std::regex::icase);
  static const std::regex kMetadata(R"(dataset_(infos?|dict)\.json|config\.json|requirements\.txt)");
  const std::string name = file.filename();
  return std::regex_search(name, kData) && !std::regex_match(name, kMetadata);
}

bool is_hub_id(const fs::path& source) {
  static const std::regex kId(R"(\w[\w.-]{0,99}/\w[\w.-]{0,99}(:([\w.-]{1,99}/)?[\w.-]{1,99})?)");
  return std::regex_match(source.string(), kId) && !is_data_file(source) && !fs::exists(source);
}

bool is_pattern(const fs::path& source) {
  return source.string().find_first_of("*?[{") != std::string::npos && !fs::exists(source);
}

std::vector<fs::path> matches_of(const fs::path& pattern) {
  glob_t found{};
  // NOLINTNEXTLINE(concurrency-mt-unsafe): nothing changes the environment or the locale
  const int status = glob(pattern.c_str(), GLOB_BRACE | GLOB_TILDE, nullptr, &found);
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

// A downloaded dataset keeps its splits side by side, and to read them all would train on the test set.
void refuse_mixed_splits(const fs::path& folder, const std::vector<fs::path>& files) {
  const auto find_split = [&](const char* words) {
    const std::regex pattern(concat("(^|[^a-z])(", words, ")[^a-z]"), std::regex::icase);
    return std::ranges::find_if(files, [&](const fs::path& file) {
      return std::regex_search(file.lexically_relative(folder).string(), pattern);
    });
  };
  const auto training = find_split("train|training");
  const auto held_out = find_split("test|testing|eval|evaluation|val|valid|validation|dev");
  if (training == files.end() || held_out == files.end() || training == held_out) return;
  fail(folder.string(), " holds more than one split: ", training->string(), " and ", held_out->string(),
       ". Name the files that you mean, as in '", (training->parent_path() / "*train*").string(), "'.");
}

}  // namespace

std::vector<fs::path> local_data_files(const fs::path& source) {
  std::vector<fs::path> files;
  for (const fs::path& match : is_pattern(source) ? matches_of(source) : std::vector{source}) {
    if (fs::is_directory(match)) {
      std::ranges::copy_if(files_below(match), std::back_inserter(files), is_data_file);
    } else if (fs::exists(match) || fs::is_symlink(match)) {
      files.push_back(match);
    }
  }
  return files;
}

std::vector<fs::path> find_data_files(const fs::path& source, TextWorker& worker) {
  if (is_hub_id(source)) {
    const std::vector<std::string> files =
        worker.request({{"op", "resolve"}, {"id", source.string()}, {"kind", "dataset"}}).at("files");
    return {files.begin(), files.end()};
  }
  const std::vector<fs::path> files = local_data_files(source);
  if (!fs::is_directory(source)) {
    require(!files.empty(), "the dataset ", source.string(),
            is_pattern(source) ? " matches no file." : " does not exist.");
    return files;
  }
  require(!files.empty(), "the folder ", source.string(), " has no JSON, CSV, Parquet or text files.");
  refuse_mixed_splits(source, files);
  std::vector<std::string> others;
  for (const fs::path& file : files_below(source)) {
    if (!is_data_file(file)) others.push_back(file.lexically_relative(source));
  }
  if (!others.empty()) log::info(source.string(), ": not read as data: ", list_some(others), ".");
  return files;
}

}  // namespace gloam
