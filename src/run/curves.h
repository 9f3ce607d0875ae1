// The curves in a run's metrics, as TensorBoard and the report show them.
#pragma once

#include "base/json.h"

namespace gloam {

// The finite numbers of one line of metrics.jsonl, as "train/KEY", "eval/SET" for a set's loss, or "eval KEY/SET".
// Those of an object are "train KEY/PART" and "eval KEY/SET PART".
std::vector<std::pair<std::string, double>> scalars_of(const Json& line);

// A curve in bounded memory: neighbouring steps are merged into ever wider spans as it grows.
class Curve {
 public:
  struct Span {
    double step;  // the mean, as is the value
    double value;
    double least;
    double most;
    int64_t count;
  };

  void add(int64_t step, double value);

  const std::vector<Span>& spans() const { return spans_; }
  double last() const { return last_; }

 private:
  std::vector<Span> spans_;
  int64_t span_count_ = 1;
  double last_ = 0;
};

}  // namespace gloam
