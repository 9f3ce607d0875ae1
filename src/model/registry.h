#pragma once

#include <deque>
#include <set>

#include "formats/schemes.h"
#include "model/bank.h"

namespace gloam {

// All that a model has declared. Layers point into it, so nothing in it ever moves.
struct Registry {
  std::deque<Parameter> parameters;
  std::deque<Projection> projections;
  std::deque<Bank> banks;
  std::deque<Parameter> stacks;   // which the banks make of some parameters, on a GPU
  std::set<std::string> carried;  // paths of modules that are in the checkpoint and not in use
  ops::Backend backend;           // which all its layers compute on
  DropoutTokens dropout_tokens;

  // What this rank has values for, with each stack in place of its members.
  std::vector<Parameter*> held() {
    std::vector<Parameter*> own;
    for (Parameter& parameter : parameters) {
      if (parameter.placement.held) own.push_back(&parameter);
    }
    return as_stacked(own);
  }

  bool carries(const std::string& name) const {
    if (is_cache_scale(name)) return true;
    for (size_t dot = name.find('.'); dot != std::string::npos; dot = name.find('.', dot + 1)) {
      if (carried.contains(name.substr(0, dot))) return true;
    }
    return false;
  }
};

}  // namespace gloam
