// What a layer's first forward pass leaves for its recomputation, so that its dearest kernels run only once.
#pragma once

#include <deque>
#include <functional>

#include "tensor/tensor.h"

namespace gloam::ops {

// Both passes must ask for the same results in the same order.
class Memo {
 public:
  void begin_replay() { replaying_ = true; }
  bool replaying() const { return replaying_; }

  // Computes some results and keeps them, or in the replay gives them up. Without a memo it only computes.
  static Tensors recall(Memo* memo, const std::function<Tensors()>& compute) {
    if (memo == nullptr) return compute();
    if (!memo->replaying_) return memo->results_.emplace_back(compute());
    Tensors oldest = std::move(memo->results_.at(0));
    memo->results_.pop_front();
    return oldest;
  }

 private:
  std::deque<Tensors> results_;
  bool replaying_ = false;
};

}  // namespace gloam::ops
