#pragma once

#include <deque>
#include <set>

#include "model/projection.h"

namespace gloam {

// All that a model has declared. Layers point into it, so nothing in it ever moves.
struct Registry {
  std::deque<Parameter> parameters;
  std::deque<Projection> projections;
  std::set<std::string> carried;  // paths of modules that are in the checkpoint and not in use

  bool carries(const std::string& name) const {
    for (size_t dot = name.find('.'); dot != std::string::npos; dot = name.find('.', dot + 1)) {
      if (carried.contains(name.substr(0, dot))) return true;
    }
    return false;
  }
};

}  // namespace gloam
