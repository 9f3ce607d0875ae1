// How long a dataset's samples are, and how much of them carries loss.
#pragma once

#include "data/dataset.h"

namespace gloam {

class DataStatistics {
 public:
  explicit DataStatistics(const Dataset& dataset);

  Json json() const { return facts_; }
  std::string table() const;

 private:
  Json facts_;
};

}  // namespace gloam
