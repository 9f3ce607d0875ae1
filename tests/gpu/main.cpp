// Tests the first GPU of this machine, or the module that GLOAM_GPU_MODULE names.
#include <ATen/Parallel.h>

#include <iostream>

#include "gpu/on_gpu.h"
#include "unit/reseed.h"

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  // The host's tensors are small, and idle threads spin. With several of these programs at once, they starve the rest.
  at::set_num_threads(1);
  try {
    gloam::open_gpu(0);
  } catch (const std::exception& error) {
    std::cerr << "Cannot test a GPU: " << error.what() << '\n';
    return 1;
  }
  std::cout << "Testing on " << gloam::gpu()->facts().name << '\n';
  testing::UnitTest::GetInstance()->listeners().Append(new gloam::test::Reseed);
  return RUN_ALL_TESTS();
}
