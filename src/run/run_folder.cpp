#include "run/run_folder.h"

#include "base/log.h"
#include "formats/config.h"

namespace gloam {
namespace {

constexpr double kSecondsBetweenReports = 30;

int64_t newest_checkpoint(const fs::path& output) {
  int64_t newest = 0;
  for (const fs::path& entry : find_run_files(output, {}).results) {
    newest = std::max(newest, checkpoint_step(entry).value_or(0));
  }
  return newest;
}

// 0, unless final/ holds the result of a run.
int64_t steps_of_finished_run(const fs::path& output) {
  const bool has_both = fs::exists(final_folder(output)) && has_run_file(output);
  return has_both ? read_versioned(output / kRunFile).value("finished_steps", 0) : 0;
}

// A start that failed before its first step has left only a record of itself.
bool holds_work(const std::vector<fs::path>& results) {
  return std::ranges::any_of(results, [](const fs::path& result) {
    if (result.filename() == kMetricsFile) return read_file(result).find(R"("loss")") != std::string::npos;
    return checkpoint_step(result) || result == final_folder(result.parent_path());
  });
}

bool was_saved_by_clock(const fs::path& checkpoint) {
  const fs::path file = checkpoint / "trainer/state.json";
  const Json state = fs::exists(file) ? Json::parse(read_file(file), nullptr, /*allow_exceptions=*/false) : Json();
  return state.contains("by_clock") && state["by_clock"] == true;
}

// The options of a run are restored, but not the faults with which an earlier release read some files.
[[noreturn]] void refuse_corrected_tokens(const fs::path& output, int64_t step) {
  const fs::path saved = step > 0 ? checkpoint_folder(output, step) : final_folder(output);
  fail("cannot resume ", output.string(), ": there is a change in ", kTokensKey,
       ". If the files are as they were, this release of gloam reads them more correctly than the one that began the "
       "run: see its changelog. To go on, start a new run in another folder with ",
       fs::exists(saved / "config.json") ? "--model " : "--adapter ", saved.string(), ".");
}

}  // namespace

Json read_versioned(const fs::path& file) {
  const Config content = Config::read(file);
  content.check(content.size("format_version") <= kRunFormat, "it has format ", content.size("format_version"),
                ", and this gloam reads up to ", kRunFormat, ". Upgrade gloam.");
  return content.values();
}

Json recorded_state(const fs::path& checkpoint) {
  try {
    const Config state = Config::read(checkpoint / "trainer/state.json");
    state.section("identity");
  } catch (const Error& error) {
    fail(describe_damage(checkpoint, error));
  }
  return read_versioned(checkpoint / "trainer/state.json");
}

fs::path find_checkpoint(const fs::path& named) {
  const std::string option = concat("--continue-from ", named.string());
  if (fs::exists(named / "trainer/state.json")) return named;
  require(fs::is_directory(named), option, ": there is no such folder.");
  const int64_t newest = newest_checkpoint(named);
  require(newest > 0, option,
          " is no checkpoint of gloam's, and holds none. To start from weights alone, give them as --model ",
          "or --adapter. --save-last keeps a checkpoint of a run's last step.");
  require(newest >= steps_of_finished_run(named), option, ": that run ended at step ", steps_of_finished_run(named),
          ", and its newest checkpoint is ", checkpoint_folder(named, newest).string(), ". Name that, or ",
          "--resume that run with more steps and --save-last.");
  return checkpoint_folder(named, newest);
}

bool has_finished(const fs::path& output) { return steps_of_finished_run(output) > 0; }

Json resumed_record(const fs::path& output) {
  if (!fs::is_directory(output)) return {};
  if (const int64_t newest = newest_checkpoint(output); newest > 0) {
    return recorded_state(checkpoint_folder(output, newest));
  }
  return steps_of_finished_run(output) > 0 ? read_versioned(output / kRunFile) : Json();
}

Json started_record(const fs::path& output) {
  return has_run_file(output) ? read_versioned(output / kRunFile) : Json();
}

void refuse_change(const fs::path& output, const std::string& what, const Json& before, const Json& now) {
  fail("cannot resume ", output.string(), ": there is a change in ", what, ", from ", excerpt(before), " to ",
       excerpt(now),
       ". Undo it, or start a new run from that one's result, or from a checkpoint with --continue-from.");
}

std::string describe_damage(const fs::path& checkpoint, const Error& cause) {
  const std::string_view reason = cause.what();
  return concat(checkpoint.string(), " is damaged: ", reason, reason.ends_with('.') ? "" : ".",
                " Restore it, or move it out of the folder to resume from the checkpoint before it.");
}

RunFolder::RunFolder(OutputSettings settings, LongRunSettings long_run, const std::vector<fs::path>& inputs)
    : settings_(std::move(settings)), long_run_(std::move(long_run)) {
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

RunFiles RunFolder::files() const {
  return find_run_files(settings_.folder, {.best_link = long_run_.keep_best, .rollouts = long_run_.save_rollouts});
}

void RunFolder::require_room() const {
  const auto [results, strangers] = files();
  refuse_strangers(strangers);
  require(!holds_work(results) || settings_.existing != Existing::kRefuse, settings_.folder.string(),
          " already holds results",
          ". Use --resume to go on from them, --overwrite to replace them, or another --output-dir.");
  if (settings_.existing != Existing::kOverwrite) return;
  for (const fs::path& result : results) refuse_strangers(additions_to(result));
}

int64_t RunFolder::claim(const RunRecord& record, const Json& former_identity) {
  lock_.emplace(settings_.folder);
  require_room();
  record_ = record;
  Json identity = record.identity;
  identity.update(former_identity);
  start_ = settings_.existing == Existing::kResume ? resume_point(identity) : 0;
  return start_;
}

bool RunFolder::begin(int64_t steps) {
  const fs::path& folder = settings_.folder;
  steps_ = steps;
  const int64_t finished_steps = settings_.existing == Existing::kResume ? steps_of_finished_run(folder) : 0;
  if (finished_steps == steps) return false;
  require(start_ <= steps, "cannot resume ", folder.string(), ": it has reached step ", start_,
          ", and this run has only ", steps, ".");
  require(start_ > 0 || finished_steps == 0, "cannot resume ", folder.string(),
          ": it finished after another number of steps, and kept no checkpoint. ", "Start a new run from its final/.");
  refuse_strangers(additions_to(final_folder(folder)));
  remove_remnants(folder);
  if (results().empty()) take_over();
  return true;
}

void RunFolder::follow(const fs::path& checkpoint, Json line) {
  const fs::path run = fs::canonical(checkpoint).parent_path();
  if (has_run_file(run) && fs::exists(run / kMetricsFile)) {
    earlier_metrics_ = run / kMetricsFile;
  } else {
    log::info(checkpoint.string(), " is not in its run's folder, so this run's curves start after it.");
  }
  unwritten_.push_back(std::move(line));
}

void RunFolder::require_space(int64_t bytes) const {
  std::error_code unknown;
  const fs::space_info space = fs::space(settings_.folder, unknown);
  const bool frees_some = settings_.existing == Existing::kOverwrite;
  require(unknown || frees_some || space.capacity == 0 || std::cmp_less_equal(bytes, space.available),
          "No space left for the result: it takes at least ", human_bytes(static_cast<double>(bytes)), ", and ",
          settings_.folder.string(), " has ", human_bytes(static_cast<double>(space.available)),
          " free. Make room, or choose another --output-dir.");
}

int64_t RunFolder::resume_point(const Json& identity) const {
  const fs::path& folder = settings_.folder;
  const int64_t newest = newest_checkpoint(folder);
  const Json recorded = resumed_record(folder);
  if (recorded.is_null()) {
    log::info(folder.string(), " has no checkpoint, so the run starts from its first step.");
    return 0;
  }
  for (const auto& item : recorded.at("identity").items()) {
    const Json now = identity.value(item.key(), Json());
    if (now == item.value()) continue;
    if (item.key() == kTokensKey && recorded.at("format_version") < kRunFormat) refuse_corrected_tokens(folder, newest);
    refuse_change(folder, item.key(), item.value(), now);
  }
  return newest;
}

Json RunFolder::run_file() const {
  return {
      {"format_version", kRunFormat},    {"identity", record_.identity},
      {"passes", record_.micro_batches}, {"options", settings_.lasting_options},
      {"resumed_after", resumed_after_}, {kRolloutsKey, long_run_.save_rollouts || has_own_rollouts(settings_.folder)}};
}

void RunFolder::take_over() {
  if (settings_.existing == Existing::kOverwrite) {
    require_room();
    // run.json stays until it is replaced, since it shows whose the others are.
    for (const fs::path& result : results()) {
      if (result.filename() != kRunFile) remove_result(result);
    }
  }
  if (start_ > 0) {
    const Json earlier = started_record(settings_.folder);
    resumed_after_ =
        earlier.contains("resumed_after") ? earlier["resumed_after"].get<std::set<int64_t>>() : resumed_after_;
    resumed_after_.erase(resumed_after_.lower_bound(start_), resumed_after_.end());
    resumed_after_.insert(start_);
  }
  report_.set_resumes({resumed_after_.begin(), resumed_after_.end()});
  write_json(settings_.folder / kRunFile, run_file());
  write_file(settings_.folder / kRecipeFile, long_run_.recipe);
  if (long_run_.tensorboard) events_ = std::make_unique<EventFile>(settings_.folder / kEventsFolder, start_ + 1);
  if (long_run_.save_rollouts) rollouts_ = std::make_unique<StepLog>(settings_.folder / kRolloutsFile, start_);
  metrics_ =
      std::make_unique<StepLog>(settings_.folder / kMetricsFile, start_, [&](const Json& line) { report_.add(line); });
  open_trackers();
}

void RunFolder::open_trackers() {
  Json config = settings_.lasting_options;
  for (const auto& option : settings_.defining_options.items()) config[option.key().substr(2)] = option.value();
  const fs::path folder = fs::canonical(settings_.folder);
  const Json opening{
      {"folder", folder / "trackers"}, {"name", folder.filename()}, {"config", config}, {"resumes", start_ > 0}};
  for (const std::string& name : long_run_.trackers) trackers_.emplace_back(name, opening);
}

void RunFolder::log_rollouts(const std::vector<Json>& lines) {
  if (long_run_.save_rollouts) unwritten_rollouts_.insert(unwritten_rollouts_.end(), lines.begin(), lines.end());
}

void RunFolder::log(const Json& line) {
  unwritten_.push_back(line);
  if (!metrics_ && line.contains("loss")) take_over();
  if (metrics_) flush();
  if (since_report_.seconds() > kSecondsBetweenReports) write_report("Under way");
}

void RunFolder::flush() {
  for (const Json& line : std::exchange(unwritten_rollouts_, {})) rollouts_->add(line);
  if (!earlier_metrics_.empty()) {
    read_steps(std::exchange(earlier_metrics_, {}), unwritten_.front().at("step"),
               [&](const Json& line) { write_line(line); });
  }
  for (const Json& line : std::exchange(unwritten_, {})) write_line(line);
}

void RunFolder::write_line(const Json& line) {
  metrics_->add(line);
  const std::vector<std::pair<std::string, double>> scalars = scalars_of(line);
  if (events_) events_->add(line.value("step", 0), scalars);
  for (Tracker& tracker : trackers_) tracker.add(line.value("step", 0), scalars);
  report_.add(line);
}

void RunFolder::sync_metrics() {
  if (!metrics_) take_over();
  flush();
  metrics_->sync();
  if (rollouts_) rollouts_->sync();
}

void RunFolder::link_best(int64_t step) const {
  const fs::path& folder = settings_.folder;
  const fs::path best = checkpoint_folder(folder, step);
  if (!long_run_.keep_best || !fs::exists(best)) return;
  const fs::path draft = folder / concat(".", kBestLink, ".partial");
  std::error_code error;
  fs::create_directory_symlink(best.filename(), draft, error);
  if (!error) fs::rename(draft, folder / kBestLink, error);
  if (error) log::warning("cannot link ", (folder / kBestLink).string(), " to ", best.string(), ": ", error.message());
  fs::remove(draft, error);
}

void RunFolder::tidy_checkpoints(int64_t best_step) {
  report_.set_best(best_step);
  link_best(best_step);
  std::vector<int64_t> steps;
  for (const fs::path& result : results()) {
    if (const auto step = checkpoint_step(result)) steps.push_back(*step);
  }
  std::ranges::sort(steps, std::greater());
  int64_t newer = 0;  // that are kept
  for (const int64_t step : steps) {
    const fs::path checkpoint = checkpoint_folder(settings_.folder, step);
    const bool is_spare = newer > 0 && ((long_run_.keep_checkpoints > 0 && newer >= long_run_.keep_checkpoints) ||
                                        was_saved_by_clock(checkpoint));
    if (is_spare && step != best_step && additions_to(checkpoint).empty()) {
      remove_result(checkpoint);
    } else {
      ++newer;
    }
  }
}

void RunFolder::write_report(const std::string& status) {
  if (!metrics_) return;
  write_file(settings_.folder / kReportFile, report_.page(settings_.folder.string(), status, steps_, long_run_.recipe));
  since_report_ = Stopwatch();
}

void RunFolder::conclude(Outcome outcome, const std::string& status) {
  write_report(status);
  for (Tracker& tracker : trackers_) tracker.end(outcome);
  for (Tracker& tracker : trackers_) tracker.await_close();
}

void RunFolder::record_finish() {
  Json content = run_file();
  content["finished_steps"] = steps_;
  write_json(settings_.folder / kRunFile, content);
}

}  // namespace gloam
