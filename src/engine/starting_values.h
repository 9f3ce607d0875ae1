// Lets a unit compute as it did before any update. That makes the model its own reference model, with no second copy.
#pragma once

#include "weights/loaded_model.h"

namespace gloam {

// While it lives, the unit's trained parameters have their values from the input files.
class StartingValues {
 public:
  StartingValues(LoadedModel& loaded, int64_t unit);
  StartingValues(const StartingValues&) = delete;
  StartingValues& operator=(const StartingValues&) = delete;
  ~StartingValues() { swap(); }

 private:
  void swap();

  std::vector<std::pair<Parameter*, Stored>> others_;  // the values that are not in use
};

}  // namespace gloam
