#include "run/run_files.h"

#include <regex>

#include "formats/peft.h"
#include "formats/text_files.h"

namespace gloam {
namespace {

bool has_name(const fs::path& path, const std::regex& pattern) {
  return std::regex_match(path.filename().string(), pattern);
}

bool is_own_checkpoint(const fs::path& entry) { return checkpoint_step(entry) && fs::is_directory(entry / "trainer"); }

// Other programs' event files and traces can lie beside ours.
void add_own_logs(std::vector<fs::path>& results, const fs::path& output) {
  static const std::regex kLog(R"(events\.out\.tfevents\.\d{16}\..*|step-[\d-]+\.rank-\d+\.json)");
  for (const fs::path& folder : {output / kEventsFolder, profile_folder(output)}) {
    const std::vector<fs::path> files = list_folder(folder);
    const size_t before = results.size();
    std::ranges::copy_if(files, std::back_inserter(results), [](const fs::path& file) { return has_name(file, kLog); });
    if (!files.empty() && results.size() - before == files.size()) results.push_back(folder);
  }
}

// It looks through a link.
std::vector<fs::path> foreign_files_in(const fs::path& folder) {
  if (!fs::is_directory(folder)) return {};
  static const std::regex kOthers(
      R"((adapter_config|index_pattern|rope)\.json|trainer/(state|checksums)\.json|)"
      R"((adapter_model|trainer/optimizer|trainer/seen)(-\d+-of-\d+)?\.safetensors(\.index\.json)?)");
  const std::vector<fs::path> own =
      fs::exists(folder / kAdapterConfigFile) ? text_files(folder) : checkpoint_files(folder);
  std::vector<fs::path> files;
  for (const fs::path& file : fs::recursive_directory_iterator(folder)) {
    const fs::path name = file.lexically_relative(folder);
    if (fs::is_directory(fs::symlink_status(file)) || std::regex_match(name.string(), kOthers)) continue;
    if (std::ranges::count(own, name) == 0) files.push_back(file);
  }
  return files;
}

}  // namespace

fs::path final_folder(const fs::path& output) { return output / "final"; }

fs::path profile_folder(const fs::path& output) { return output / "profile"; }

fs::path checkpoint_folder(const fs::path& output, int64_t step) { return output / concat("checkpoint-", step); }

std::optional<int64_t> checkpoint_step(const fs::path& path) {
  static const std::regex kName(R"(checkpoint-(\d{1,18}))");
  const std::string name = path.filename();
  std::smatch match;
  return std::regex_match(name, match, kName) ? std::optional(std::stoll(match[1])) : std::nullopt;
}

bool has_run_file(const fs::path& output) {
  if (!fs::is_regular_file(output / kRunFile)) return false;
  const Json content = Json::parse(read_file(output / kRunFile), nullptr, /*allow_exceptions=*/false);
  return content.contains("format_version") && content.contains("identity");
}

bool has_own_rollouts(const fs::path& output) {
  return fs::is_regular_file(output / kRolloutsFile) && has_run_file(output) &&
         Json::parse(read_file(output / kRunFile)).value(kRolloutsKey, Json()) == true;
}

// A run starts only where its names are free, and writes run.json first. So in its folder they are its own.
RunFiles find_run_files(const fs::path& output, ExtraNames needs) {
  const std::vector<fs::path> entries = list_folder(output);
  const bool holds_a_run = has_run_file(output) || std::ranges::any_of(entries, is_own_checkpoint);
  RunFiles found;
  for (const fs::path& entry : entries) {
    const auto add = [&](bool is_own) { (is_own ? found.results : found.strangers).push_back(entry); };
    const auto is_named = [&](const char* name) { return entry.filename() == name; };
    if (checkpoint_step(entry)) {
      add(is_own_checkpoint(entry));
    } else if (entry == final_folder(output)) {
      add(holds_a_run && fs::is_directory(entry));
    } else if (std::ranges::any_of(std::array{kMetricsFile, kRunFile, kRecipeFile, kReportFile}, is_named)) {
      add(holds_a_run && fs::is_regular_file(entry));
    } else if (is_named(kBestLink)) {
      const bool is_own = holds_a_run && fs::is_symlink(entry) && checkpoint_step(fs::read_symlink(entry));
      if (is_own || needs.best_link) add(is_own);
    } else if (is_named(kRolloutsFile)) {
      if (const bool is_own = has_own_rollouts(output); is_own || needs.rollouts) add(is_own);
    }
  }
  if (holds_a_run) add_own_logs(found.results, output);
  return found;
}

std::vector<fs::path> additions_to(const fs::path& result) {
  const bool is_saved_folder = checkpoint_step(result) || result == final_folder(result.parent_path());
  return is_saved_folder && !fs::is_symlink(result) ? foreign_files_in(result) : std::vector<fs::path>();
}

void carry_additions_over(const fs::path& result) {
  for (const fs::path& file : foreign_files_in(result)) {
    const fs::path copy = staging_path(result) / file.lexically_relative(result);
    fs::create_directories(copy.parent_path());
    fs::copy(file, copy, fs::copy_options::copy_symlinks);
  }
}

void refuse_strangers(const std::vector<fs::path>& files) {
  require(files.empty(), "this command would replace ", list_some(std::vector<std::string>(files.begin(), files.end())),
          ", which gloam did not write. Move that away, or choose another --output-dir.");
}

void remove_result(const fs::path& result) {
  if (fs::is_symlink(result) || !fs::is_directory(result) || fs::is_empty(result)) {
    fs::remove(result);
    return;
  }
  // It loses its name first, so that a kill cannot leave half a checkpoint under it.
  fs::remove_all(staging_path(result));
  fs::rename(result, staging_path(result));
  fs::remove_all(staging_path(result));
}

void remove_remnants(const fs::path& output) {
  static const std::regex kName(R"(\.(final|best|checkpoint-\d+|sampler-\d+)\.(partial|replaced))");
  for (const fs::path& entry : list_folder(output)) {
    if (has_name(entry, kName)) fs::remove_all(entry);
  }
}

}  // namespace gloam
