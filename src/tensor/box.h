// A part of a vector or a matrix.
#pragma once

#include "tensor/stored.h"

namespace gloam {

// A range along each dimension.
struct Box {
  std::vector<Range> ranges;

  static Box whole(at::IntArrayRef shape) {
    Box box;
    for (const int64_t extent : shape) box.ranges.push_back({0, extent});
    return box;
  }

  Shape shape() const {
    Shape extents;
    for (const Range range : ranges) extents.push_back(range.size());
    return extents;
  }

  // Some of its rows, counted from its own first.
  Box rows(Range own) const {
    Box part = *this;
    part.ranges.front() = own.shifted(ranges.front().begin);
    return part;
  }

  Stored cut(Stored tensor) const {
    for (int64_t dimension = 0; dimension < std::ssize(ranges); ++dimension) {
      tensor = tensor.slice(dimension, ranges[dimension]);
    }
    return tensor;
  }
};

}  // namespace gloam
