# The CPU kernels, the operations and their unit tests, cross-compiled for 64-bit Arm by scripts/test-neon. It is a
# project of its own, so that it needs no Arm library but torch.
cmake_minimum_required(VERSION 3.25)
project(gloam_neon LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(root "${PROJECT_SOURCE_DIR}/../..")
include("${root}/cmake/Torch.cmake")
include("${root}/cmake/Kernels.cmake")
# Only the headers of these are taken from the host.
file(COPY /usr/include/nlohmann /usr/include/xxhash.h DESTINATION "${PROJECT_BINARY_DIR}/include")
include_directories(SYSTEM "${PROJECT_BINARY_DIR}/include" /usr/src/googletest/googletest/include)
include_directories("${root}/src" "${root}/src/parallel/gloo_declarations" /usr/src/googletest/googletest)

file(GLOB kernel_sources "${root}/src/base/*.cpp" "${root}/src/kernels/cpu/*.cpp"
     "${root}/src/kernels/cpu/attention/*.cpp" "${root}/src/kernels/cpu/precision/*.cpp")
add_library(gloam_kernels STATIC ${kernel_sources})
target_compile_options(gloam_kernels PRIVATE -O3)
target_link_libraries(gloam_kernels PRIVATE ${TORCH_OPENMP})
add_instruction_sets(gloam_kernels)

set(patterns tests/unit/main.cpp tests/unit/checks.cpp tests/unit/inputs.cpp src/ops/*.cpp src/ops/*/*.cpp
             src/device/gpu.cpp src/tensor/stored.cpp src/parallel/differentiable.cpp src/parallel/group.cpp
             src/parallel/backlog.cpp src/parallel/device_channel.cpp)
list(TRANSFORM patterns PREPEND "${root}/")
file(GLOB sources ${patterns})
file(GLOB tests "${root}/tests/unit/*_test.cpp")
foreach(test IN LISTS tests)
  file(STRINGS "${test}" kernel_suites REGEX "Kernel,")
  if(kernel_suites)
    list(APPEND sources "${test}")
  endif()
endforeach()
add_executable(gloam_unit_tests ${sources} /usr/src/googletest/googletest/src/gtest-all.cc)
target_link_libraries(gloam_unit_tests PRIVATE gloam_kernels gloam_libtorch)
target_precompile_headers(gloam_unit_tests PRIVATE <ATen/ATen.h> <ATen/core/grad_mode.h> <gtest/gtest.h> <ranges> <span>)
