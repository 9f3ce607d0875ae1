// One kind of matrix of the experts that a rank holds in a layer, such as their up-projections.
//
// On the CPU it is a list, whose members are read where they are mapped. On a GPU, W, A and B are each stacked into one
// tensor, so that the number of launches does not depend on the number of experts.
#pragma once

#include <deque>

#include "model/projection.h"

namespace gloam {

class Bank {
 public:
  void add(const Projection& member) { members_.push_back(&member); }

  int64_t size() const { return std::ssize(members_); }
  int64_t kept_input() const { return members_.empty() ? 0 : members_.front()->kept_input(); }

  // Once the members have their values. It leaves them as they are, and returns false, if they are not all alike.
  bool stack(std::deque<Parameter>& stacks) const;

  // The first counts[0] rows of `x` go through the first member, the next counts[1] through the second, and so on.
  Tensor apply(const Tensor& x, const std::vector<int64_t>& counts, ops::Result result = ops::Result::kRead) const;
  static Tensors apply_together(const std::vector<const Bank*>& banks, const Tensor& x,
                                const std::vector<int64_t>& counts);

 private:
  const ops::Backend& backend() const { return members_.front()->scope_.backend(); }
  bool is_stacked() const { return members_.front()->weight_->stack != nullptr; }
  ops::Weight stacked_weight(const std::vector<int64_t>& counts) const;

  std::vector<const Projection*> members_;
};

}  // namespace gloam
