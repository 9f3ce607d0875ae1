// report.html: a run's curves, answers and recipe in one page, which has no script and loads nothing.
#pragma once

#include <map>

#include "run/chart.h"

namespace gloam {

class Report {
 public:
  // A line of metrics.jsonl.
  void add(const Json& line);

  // The step that --keep-best holds, or 0. Without it, the best step is that of the first set's best evaluation.
  void set_best(int64_t step) { kept_best_ = step; }
  void set_resumes(std::vector<int64_t> steps) { resumes_ = std::move(steps); }

  // `status` is such as "Finished".
  std::string page(const std::string& title, const std::string& status, int64_t steps, const std::string& recipe) const;

 private:
  void rank(const Json& evaluation);
  std::optional<int64_t> best_step() const;
  std::vector<Mark> marks() const;
  std::string legend() const;
  std::string chart(const std::string& key, std::string_view title, double unit) const;
  std::string charts() const;
  std::string phases() const;
  std::string answers() const;

  std::map<std::string, Curve> curves_;
  std::vector<std::pair<int64_t, Json>> answers_;  // of the first step, and of the latest few
  std::vector<Json> phases_;                       // the line that begins each but the first
  std::vector<int64_t> resumes_;
  std::string first_set_;
  std::optional<std::pair<double, int64_t>> best_;  // a loss, and its step
  int64_t kept_best_ = 0;
  int64_t step_ = 0;
  int64_t skipped_ = 0;
  int64_t tokens_ = 0;
  double seconds_ = 0;
};

}  // namespace gloam
