// Lists of tensors between neighbouring pipeline stages.
#pragma once

#include "parallel/group.h"

namespace gloam {

// One direction of the pipeline. A list describes itself, so the link knows nothing of what a layer passes on.
class StageLink {
 public:
  // Lists go to stage + step, and come from stage - step.
  StageLink(const Group& pipeline, int64_t step) : pipeline_(&pipeline), step_(step) {}

  // Returns at once, unless the last list is still on its way. Tensors may be undefined.
  void send(const Tensors& tensors);
  Tensors receive(size_t count) const;

  // Keeps a list back until `send_held`, which does nothing if there is none.
  void hold(Tensors tensors) { held_ = std::move(tensors); }
  void send_held();

  // Waits until all that was sent has arrived.
  void flush();

 private:
  int tag(size_t part) const { return static_cast<int>(2 * part) + (step_ > 0 ? 0 : 1); }

  const Group* pipeline_;
  int64_t step_;
  std::vector<Pending> sends_;
  Tensors held_;
};

}  // namespace gloam
