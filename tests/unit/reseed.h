#pragma once

#include <ATen/Context.h>
#include <gtest/gtest.h>

namespace gloam::test {

// A test draws the same numbers whether it runs alone or among others.
class Reseed : public testing::EmptyTestEventListener {
 public:
  void OnTestStart(const testing::TestInfo& /*test*/) override { at::manual_seed(0); }
};

}  // namespace gloam::test
