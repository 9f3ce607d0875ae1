// A JSON Lines file of a run, whose lines have a `step` and come in the order of those.
#pragma once

#include "base/json.h"

namespace gloam {

class StepLog {
 public:
  using Reader = std::function<void(const Json& line)>;

  // Forgets what was logged after the step `start`, and a line that a kill has torn. A run that starts from 0 keeps
  // nothing. `on_kept` sees the lines that stay.
  StepLog(const fs::path& path, int64_t start, const Reader& on_kept = nullptr);

  void add(const Json& line) { file_.append(to_line(line) + "\n"); }
  void sync() { file_.sync(); }

 private:
  File file_;
};

// Shows such a file's whole lines up to the step `last`, and returns their bytes.
int64_t read_steps(const fs::path& path, int64_t last, const StepLog::Reader& reader);

}  // namespace gloam
