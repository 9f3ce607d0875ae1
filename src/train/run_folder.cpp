#include "train/run_folder.h"

#include <fcntl.h>
#include <sys/file.h>

#include <regex>

#include "base/log.h"

namespace gloam {
namespace {

constexpr const char* kMetricsFile = "metrics.jsonl";
constexpr const char* kRunFile = "run.json";
constexpr const char* kRecipeFile = "resolved-recipe.yaml";
constexpr const char* kReportFile = "report.html";
constexpr const char* kEventsFolder = "tensorboard";
constexpr const char* kBestLink = "best";
constexpr double kSecondsBetweenReports = 30;

std::optional<int64_t> checkpoint_step(const fs::path& path) {
  static const std::regex kName(R"(checkpoint-(\d{1,18}))");
  const std::string name = path.filename();
  std::smatch match;
  return std::regex_match(name, match, kName) ? std::optional(std::stoll(match[1])) : std::nullopt;
}

// What an interrupted save leaves.
bool is_remnant(const fs::path& path) {
  static const std::regex kName(R"(\.(final|best|checkpoint-\d+)\.(partial|replaced))");
  return std::regex_match(path.filename().string(), kName);
}

// It loses its name first, so that a kill cannot leave half a checkpoint under it.
void remove_result(const fs::path& path) {
  if (fs::is_symlink(path) || !fs::is_directory(path) || path.filename() == kEventsFolder) {
    fs::remove_all(path);
    return;
  }
  fs::remove_all(staging_path(path));
  fs::rename(path, staging_path(path));
  fs::remove_all(staging_path(path));
}

Json recorded_state(const fs::path& checkpoint) {
  try {
    const Config state = Config::read(checkpoint / "trainer/state.json");
    state.section("identity");
  } catch (const Error& error) {
    refuse_damaged(checkpoint, error);
  }
  return read_versioned(checkpoint / "trainer/state.json");
}

int64_t newest_checkpoint(const fs::path& output) {
  int64_t newest = 0;
  for (const fs::path& entry : list_folder(output)) newest = std::max(newest, checkpoint_step(entry).value_or(0));
  return newest;
}

// 0, unless final/ holds the result of a run.
int64_t steps_of_finished_run(const fs::path& output) {
  return fs::exists(final_folder(output)) ? read_versioned(output / kRunFile).value("finished_steps", 0) : 0;
}

}  // namespace

Json read_versioned(const fs::path& file) {
  const Config content = Config::read(file);
  content.check(content.size("format_version") <= kRunFormat, "it has format ", content.size("format_version"),
                ", and this gloam reads up to ", kRunFormat, ". Upgrade gloam.");
  return content.values();
}

fs::path final_folder(const fs::path& output) { return output / "final"; }

fs::path profile_folder(const fs::path& output) { return output / "profile"; }

fs::path checkpoint_folder(const fs::path& output, int64_t step) { return output / concat("checkpoint-", step); }

Json resumed_record(const fs::path& output) {
  if (!fs::is_directory(output)) return {};
  if (const int64_t newest = newest_checkpoint(output); newest > 0) {
    return recorded_state(checkpoint_folder(output, newest));
  }
  return steps_of_finished_run(output) > 0 ? read_versioned(output / kRunFile) : Json();
}

void refuse_damaged(const fs::path& checkpoint, const Error& cause) {
  const std::string_view reason = cause.what();
  fail(checkpoint.string(), " is damaged: ", reason, reason.ends_with('.') ? "" : ".",
       " Restore it, or move it out of the folder to resume from the checkpoint before it.");
}

RunFolder::RunFolder(OutputSettings settings, CareSettings care, const std::vector<fs::path>& inputs)
    : settings_(std::move(settings)), care_(std::move(care)) {
  const fs::path& folder = settings_.folder;
  require(!fs::exists(folder) || fs::is_directory(folder), "--output-dir ", folder.string(),
          " is a file, but must be a folder.");
  require_room();
  for (const fs::path& result : results()) {
    for (const fs::path& input : inputs) {
      require(!lies_within(input, result), "this run reads ", input.string(), ", and would replace ", result.string(),
              ". Choose another --output-dir.");
    }
  }
}

std::vector<fs::path> RunFolder::results() const {
  std::vector<fs::path> found;
  for (const fs::path& entry : list_folder(settings_.folder)) {
    const fs::path name = entry.filename();
    const auto is_named = [&](const char* result) { return name == result; };
    if (std::ranges::any_of(
            std::array{"final", "profile", kMetricsFile, kRunFile, kRecipeFile, kReportFile, kEventsFolder},
            is_named) ||
        checkpoint_step(entry) || (name == kBestLink && fs::is_symlink(entry))) {
      found.push_back(entry);
    }
  }
  return found;
}

void RunFolder::require_room() const {
  const std::vector<fs::path> found = results();
  require(found.empty() || settings_.existing != Existing::kRefuse, settings_.folder.string(), " already holds results",
          ". Use --resume to go on from them, --overwrite to replace them, or another --output-dir.");
}

int64_t RunFolder::begin(const RunRecord& record, int64_t steps) {
  const fs::path& folder = settings_.folder;
  std::error_code error;
  fs::create_directories(folder, error);
  require(!error, "cannot create --output-dir ", folder.string(), ": ", error.message());
  lock_ = std::make_unique<File>(folder, O_RDONLY);
  // A file system that has no locks is no reason to refuse the run.
  require(flock(lock_->descriptor(), LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK, "another run is writing to ",
          folder.string(), ". Wait for it, or choose another --output-dir.");
  require_room();

  record_ = record;
  steps_ = steps;
  start_ = settings_.existing == Existing::kResume ? resume_point(steps) : 0;
  if (start_ > steps) return start_;
  for (const fs::path& entry : list_folder(folder)) {
    if (is_remnant(entry)) fs::remove_all(entry);
  }
  if (results().empty()) take_over();
  return start_;
}

int64_t RunFolder::resume_point(int64_t steps) const {
  const fs::path& folder = settings_.folder;
  const int64_t newest = newest_checkpoint(folder);
  const int64_t finished_steps = steps_of_finished_run(folder);
  const Json recorded = resumed_record(folder);
  if (recorded.is_null()) {
    log::info(folder.string(), " has no checkpoint, so the run starts from its first step.");
    return 0;
  }
  for (const auto& item : recorded.at("identity").items()) {
    const Json now = record_.identity.value(item.key(), Json());
    require(now == item.value(), "cannot resume ", folder.string(), ": there is a change in ", item.key(), ", from ",
            excerpt(item.value()), " to ", excerpt(now), ". Undo it, or start a new run from that one's result.");
  }
  if (finished_steps == steps) return steps + 1;
  require(newest <= steps, "cannot resume ", folder.string(), ": it has reached step ", newest,
          ", and this run has only ", steps, ".");
  require(newest > 0, "cannot resume ", folder.string(),
          ": it finished after another number of steps, and kept no checkpoint. ", "Start a new run from its final/.");
  return newest;
}

Json RunFolder::run_file() const {
  return {{"format_version", kRunFormat}, {"identity", record_.identity}, {"passes", record_.passes}};
}

void RunFolder::take_over() {
  if (settings_.existing == Existing::kOverwrite) {
    for (const fs::path& result : results()) remove_result(result);
  }
  write_json(settings_.folder / kRunFile, run_file());
  write_file(settings_.folder / kRecipeFile, care_.recipe);
  if (care_.tensorboard) events_ = std::make_unique<EventFile>(settings_.folder / kEventsFolder, start_ + 1);
  const fs::path path = settings_.folder / kMetricsFile;
  metrics_ = std::make_unique<File>(path, O_WRONLY | O_CREAT);
  const std::string logged = read_file(path);
  size_t kept = 0;
  for (size_t end = logged.find('\n'); end != std::string::npos; end = logged.find('\n', kept)) {
    const Json line = Json::parse(logged.substr(kept, end - kept), nullptr, /*allow_exceptions=*/false);
    if (!line.is_object() || line.value("step", start_) > start_) break;
    report_.add(line);
    kept = end + 1;
  }
  metrics_->resize(static_cast<int64_t>(kept));
}

void RunFolder::log(const Json& line) {
  unwritten_.push_back(line);
  if (!metrics_ && line.contains("loss")) take_over();
  if (metrics_) flush();
  if (since_report_.seconds() > kSecondsBetweenReports) write_report("Under way");
}

void RunFolder::flush() {
  for (const Json& line : std::exchange(unwritten_, {})) {
    metrics_->append(to_line(line) + "\n");
    if (events_) events_->add(line.at("step"), scalars_of(line));
    report_.add(line);
  }
}

void RunFolder::sync_metrics() {
  if (!metrics_) take_over();
  flush();
  metrics_->sync();
}

void RunFolder::tidy_checkpoints(int64_t best_step) const {
  const fs::path& folder = settings_.folder;
  if (const fs::path best = checkpoint_folder(folder, best_step); fs::exists(best)) {
    const fs::path draft = folder / concat(".", kBestLink, ".partial");
    std::error_code error;
    fs::create_directory_symlink(best.filename(), draft, error);
    if (!error) fs::rename(draft, folder / kBestLink, error);
    if (error) {
      log::warning("cannot link ", (folder / kBestLink).string(), " to ", best.string(), ": ", error.message());
    }
    fs::remove(draft, error);
  }
  if (care_.keep_checkpoints == 0) return;
  std::vector<int64_t> steps;
  for (const fs::path& result : results()) {
    if (const auto step = checkpoint_step(result)) steps.push_back(*step);
  }
  std::ranges::sort(steps, std::greater());
  for (int64_t index = care_.keep_checkpoints; index < std::ssize(steps); ++index) {
    if (steps[index] != best_step) remove_result(checkpoint_folder(folder, steps[index]));
  }
}

void RunFolder::write_report(const std::string& status) {
  if (!metrics_) return;
  write_file(settings_.folder / kReportFile, report_.page(settings_.folder.string(), status, steps_, care_.recipe));
  since_report_ = Stopwatch();
}

void RunFolder::record_finish() {
  write_report("Finished");
  Json content = run_file();
  content["finished_steps"] = steps_;
  write_json(settings_.folder / kRunFile, content);
}

}  // namespace gloam
