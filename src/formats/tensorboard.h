// An event file of scalars, as TensorBoard reads it.
#pragma once

#include "base/files.h"

namespace gloam {

class EventFile {
 public:
  // A new file in `folder`. It tells TensorBoard to forget what earlier files logged from `first_step` on.
  EventFile(const fs::path& folder, int64_t first_step);

  void add(int64_t step, const std::vector<std::pair<std::string, double>>& scalars) const;

 private:
  void append(int64_t step, std::string_view fields) const;

  File file_;
};

}  // namespace gloam
