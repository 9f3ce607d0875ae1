// Brings frozen weights to where they are used, one unit ahead of the arithmetic.
//
// Offloaded weights go from the mapped files through pinned buffers to the GPU, on a thread and a stream of their own.
// Of a stack of experts, only those that had rows the last time go ahead, and any others follow once they have rows.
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

  // A few tokens meet few experts, so reading whole units ahead from the files would only slow them down.
  void set_read_ahead(bool reads) { reads_ahead_ = reads; }

  // Gives the unit its weights, and starts on those of the next.
  void acquire(int64_t unit, std::optional<int64_t> next_unit);
  void release(int64_t unit);

 private:
  struct Fetch {
    int64_t unit;
    std::vector<Stored> weights;  // on the device
    std::future<void> queued;
  };

  // For each member of an offloaded stack.
  struct Presence {
    std::vector<bool> expected;  // it had rows when the unit last chose experts, so a backward pass may need it
    std::vector<bool> uploaded;
    std::vector<bool> used;  // since the unit was acquired; empty until it chooses
  };

  Fetch start_fetch(int64_t unit);
  void fetch_missing(const Parameter& stack, const std::vector<int64_t>& counts);

  std::vector<std::vector<Parameter*>> offloaded_;  // by unit
  std::vector<Tensors> mapped_;                     // by unit, if they are read ahead
  bool reads_ahead_ = true;
  std::unordered_map<const Parameter*, Presence> presence_;
  std::optional<Uploader> uploader_;
  std::optional<Uploader> urgent_uploader_;
  std::optional<Fetch> ahead_;  // its thread uses the members above, and so must end first
};

}  // namespace gloam
