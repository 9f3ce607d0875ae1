// Rows that fall into consecutive groups, one for each member of a stack, and matmuls that go group by group.
#pragma once

#include "ops/gpu/operands.h"

namespace gloam::ops {

// The matmuls are fastest if their widths are multiples of this.
inline constexpr int64_t kGroupAlignment = 8;

struct Groups {
  Shape ends;
  Tensor on_device{};  // int32

  Range rows(int64_t group) const { return {group > 0 ? ends[group - 1] : 0, ends[group]}; }
  int64_t count() const { return std::ssize(ends); }
};

// [rows, depth] x [groups, depth, width] to [rows, width], all in bfloat16
Tensor grouped_mm(const Tensor& left, const Tensor& right, const Groups& groups);

// [rows, height] and [rows, width] to [groups, height, width], summed over each group's rows. No group is empty.
Tensor correlate_groups(const Tensor& left, const Tensor& right, const Groups& groups);

// Members that have rows, and those rows. Its groups count from its own first.
struct Slab {
  Shape listed;
  Range rows;
  Groups groups;
  Tensor listed_on_device{};

  Members members() const { return {listed, listed_on_device}; }
};

struct Grouping {
  Groups all;
  Slab busy;

  Grouping(const std::vector<int64_t>& counts, at::Device device);

  // `busy`, in parts of at most so many members.
  std::vector<Slab> slabs(int64_t most_members) const;
};

}  // namespace gloam::ops
