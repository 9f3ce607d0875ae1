#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <gtest/gtest.h>

namespace gloam::test {

// A test draws the same numbers whether it runs alone or among others.
class Reseed : public testing::EmptyTestEventListener {
 public:
  void OnTestStart(const testing::TestInfo& /*test*/) override {
    at::Generator(at::detail::getDefaultCPUGenerator()).set_current_seed(0);
  }
};

}  // namespace gloam::test
