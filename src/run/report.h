// report.html: a run's curves, answers and recipe in one page, which has no script and loads nothing.
#pragma once

#include <map>

#include "run/curves.h"

namespace gloam {

class Report {
 public:
  // A line of metrics.jsonl.
  void add(const Json& line);

  // `status` is such as "Finished".
  std::string page(const std::string& title, const std::string& status, int64_t steps, const std::string& recipe) const;

 private:
  std::string chart(const std::string& key, std::string_view title, double unit) const;
  std::string charts() const;
  std::string phases() const;
  std::string answers() const;

  std::map<std::string, Curve> curves_;
  std::vector<std::pair<int64_t, Json>> answers_;  // of the first step, and of the latest few
  std::vector<Json> phases_;                       // the line that begins each but the first
  int64_t step_ = 0;
  int64_t skipped_ = 0;
  int64_t tokens_ = 0;
  double seconds_ = 0;
};

}  // namespace gloam
