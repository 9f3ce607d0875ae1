#include <gtest/gtest.h>

#include <iostream>

#include "base/error.h"
#include "kernels/cpu/simd.h"
#include "ops/backend.h"
#include "reseed.h"

namespace {

constexpr int kSkipped = 77;  // ctest's SKIP_RETURN_CODE

}  // namespace

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  try {
    gloam::kernels::simd();
  } catch (const gloam::Error& error) {
    std::cout << "Skipped: " << error.what() << '\n';
    return kSkipped;
  }
  gloam::ops::prepare_cpu(2);
  testing::UnitTest::GetInstance()->listeners().Append(new gloam::test::Reseed);
  return RUN_ALL_TESTS();
}
