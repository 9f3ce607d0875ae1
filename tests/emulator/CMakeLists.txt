find_package(Boost 1.74 REQUIRED COMPONENTS context CONFIG)

# What is built on this library gets the host's primitives, so it can compile the sources of the CUDA kernels.
add_library(gloam_emulator STATIC block.cpp copies.cpp fiber.cpp grid.cpp synchronization.cpp warp_instructions.cpp)
target_include_directories(gloam_emulator PUBLIC .. "${PROJECT_SOURCE_DIR}/src")
target_compile_options(gloam_emulator PUBLIC -O2 -fno-strict-aliasing)
target_link_libraries(gloam_emulator PRIVATE Boost::context)
set_target_properties(gloam_emulator PROPERTIES CXX_VISIBILITY_PRESET hidden)

add_executable(gloam_emulator_tests emulator_test.cpp)
target_link_libraries(gloam_emulator_tests PRIVATE gloam_emulator GTest::gtest_main)
add_test(NAME emulator COMMAND gloam_emulator_tests --gtest_brief=1)
