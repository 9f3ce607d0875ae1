// Brings frozen weights to where they are used, one unit ahead of the arithmetic.
//
// Offloaded weights go from the mapped files through pinned buffers to the GPU, on a thread and a stream of their own.
// On a CPU, the same thread reads the files ahead if they are too large to stay in memory.
#pragma once

#include <future>
#include <optional>

#include "device/uploader.h"
#include "model/model.h"

namespace gloam {

class WeightStream {
 public:
  explicit WeightStream(Model& model);

  // Gives the unit its weights, and starts on those of the next.
  void acquire(int64_t unit, std::optional<int64_t> next_unit);
  void release(int64_t unit);

 private:
  struct Fetch {
    int64_t unit;
    Tensors weights;  // on the device
    std::future<void> queued;
  };

  Fetch start_fetch(int64_t unit);

  std::vector<std::vector<Parameter*>> offloaded_;  // by unit
  std::vector<Tensors> mapped_;                     // by unit, if they are read ahead
  std::optional<Uploader> uploader_;
  std::optional<Fetch> ahead_;  // its thread uses the members above, and so must end first
};

}  // namespace gloam
