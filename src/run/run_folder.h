// A run's --output-dir. Only rank 0 opens it, and it touches nothing there but a run's results.
#pragma once

#include <list>
#include <set>

#include "base/clock.h"
#include "base/error.h"
#include "base/json.h"
#include "formats/tensorboard.h"
#include "run/report.h"
#include "run/run_files.h"
#include "run/settings.h"
#include "run/step_log.h"
#include "run/tracker.h"

namespace gloam {

// Of run.json and of checkpoint-STEP/trainer/. Format 1 has no `passes` or `options`, another hash in its checksums,
// and in its identity the third of these keys for the first.
inline constexpr int64_t kRunFormat = 2;
inline constexpr const char* kWeightsKey = "the weights or the config of the model or adapter";
inline constexpr const char* kTokensKey = "the tokens of the data";
inline constexpr const char* kFormerWeightsKey = "the files of the model or adapter";

// What both say of a run.
struct RunRecord {
  Json identity;       // the options and fingerprints that a resumed run must match
  Json micro_batches;  // which a resumed run keeps unless told otherwise: see plan/micro_batch_size.h
  // These two are for a run that continues from a checkpoint, whose own tensors are float32.
  Json options{};  // see OutputSettings::lasting_options
  bool saves_bfloat16 = false;
};

// Reads one of our JSON files, and refuses a format of a later release.
Json read_versioned(const fs::path& file);

// The content of a checkpoint's trainer/state.json.
Json recorded_state(const fs::path& checkpoint);

// What --continue-from names: a checkpoint, or a run's folder for its newest.
fs::path find_checkpoint(const fs::path& named);

// Whether final/ holds the result of a run.
bool has_finished(const fs::path& output);

// The content of the state.json or run.json that --resume goes on from. Null if the run would start afresh.
Json resumed_record(const fs::path& output);

// The content of run.json, which a run writes before it saves anything. Null if gloam has written none there.
Json started_record(const fs::path& output);

// Of something in the identity of the run in `output`.
[[noreturn]] void refuse_change(const fs::path& output, const std::string& what, const Json& before, const Json& now);

// gloam never passes over a checkpoint by itself: the damage may be a passing fault of the file system.
std::string describe_damage(const fs::path& checkpoint, const Error& cause);

class RunFolder {
 public:
  // Refuses a folder that holds results, unless told what to do with them. Nothing changes until `begin`.
  // `inputs` are what the run reads, which --overwrite must not remove.
  RunFolder(OutputSettings settings, LongRunSettings long_run, const std::vector<fs::path>& inputs);

  // Claims the folder, once all else is known to be in order. Returns the step of the checkpoint to go on from, or 0 to
  // start afresh. `former_identity` is what only runs of format 1 recorded.
  int64_t claim(const RunRecord& record, const Json& former_identity);

  // Once the run's last step is known. Returns false if a run that is being resumed has finished.
  bool begin(int64_t steps);

  // The log then starts with that of the checkpoint's run up to its step, and with this line.
  void follow(const fs::path& checkpoint, Json line);

  // Refuses to start a run whose result could not be saved.
  void require_space(int64_t bytes) const;

  // Earlier results last until a step has gone well: only a line with a loss makes --overwrite remove them, or
  // --resume forget what was logged after its checkpoint.
  void log(const Json& line);

  // For rollouts.jsonl, if the run keeps one. They are written with the step's line.
  void log_rollouts(const std::vector<Json>& lines);

  // Before anything is saved.
  void sync_metrics();

  // After a save: links `best` to that step's checkpoint, and removes those that are not to be kept, unless
  // somebody has put a file in them.
  void tidy_checkpoints(int64_t best_step);

  // Brings report.html up to date, if this run has written anything, and closes the trackers. `status` is for the
  // report, such as "Finished".
  void conclude(Outcome outcome, const std::string& status);

  // Once final/ holds the result.
  void record_finish();

 private:
  RunFiles files() const;
  std::vector<fs::path> results() const { return files().results; }
  void require_room() const;
  int64_t resume_point(const Json& identity) const;
  void link_best(int64_t step) const;
  Json run_file() const;
  void take_over();
  void open_trackers();
  void write_report(const std::string& status);
  void flush();
  void write_line(const Json& line);

  OutputSettings settings_;
  LongRunSettings long_run_;
  RunRecord record_;
  int64_t start_ = 0;
  int64_t steps_ = 0;
  fs::path earlier_metrics_;  // until they have been copied
  std::vector<Json> unwritten_;
  std::vector<Json> unwritten_rollouts_;
  std::optional<FolderLock> lock_;
  std::unique_ptr<StepLog> metrics_;
  std::unique_ptr<StepLog> rollouts_;
  std::unique_ptr<EventFile> events_;
  std::list<Tracker> trackers_;
  std::set<int64_t> resumed_after_;  // the steps from which the run has gone on
  Report report_;
  Stopwatch since_report_;
};

}  // namespace gloam
