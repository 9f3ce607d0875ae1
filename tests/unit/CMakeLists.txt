add_library(gloam_test_support STATIC checks.cpp inputs.cpp)
target_include_directories(gloam_test_support INTERFACE ..)
target_link_libraries(gloam_test_support PUBLIC gloam_engine GTest::gtest)
target_precompile_headers(gloam_test_support REUSE_FROM gloam_engine)

file(GLOB test_sources CONFIGURE_DEPENDS *_test.cpp)
add_library(gloam_unit_suites OBJECT main.cpp ${test_sources})
target_link_libraries(gloam_unit_suites PUBLIC gloam_test_support)
target_precompile_headers(gloam_unit_suites REUSE_FROM gloam_engine)
foreach(program gloam_unit_tests gloam_portable_avx512_tests)
  add_executable(${program})
  target_link_libraries(${program} PRIVATE gloam_unit_suites)
  set_target_properties(${program} PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")
endforeach()

# The tiles and bfloat16 pairs of AVX-512 without its instructions. This table is linked first, and so is the baseline.
add_instruction_set(gloam_portable_avx512_tests portable_avx512 kSimdBaseline 16 32 -O1 -D__AVX512BF16__)
target_include_directories(gloam_simd_portable_avx512 PRIVATE portable_avx512)

# Idle threads sleep, because some tests start more of them than a small machine has cores.
function(add_unit_tests name program filter)
  add_test(NAME ${name} COMMAND ${program} --gtest_brief=1 --gtest_filter=${filter})
  set(environment OMP_WAIT_POLICY=passive ${ARGN})
  set_tests_properties(${name} PROPERTIES ENVIRONMENT "${environment}" SKIP_RETURN_CODE 77 TIMEOUT 300)
endfunction()

# A suite's name says how it runs: *Kernel once for each instruction set, and all others on the fastest.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(instruction_sets sse2 avx2 avx512 avx512bf16 brgemm)
else()
  set(instruction_sets neon)
endif()
foreach(name IN LISTS instruction_sets)
  add_unit_tests(kernels_${name} gloam_unit_tests "*Kernel.*" GLOAM_SIMD=${name})
endforeach()
add_unit_tests(kernels_portable_avx512 gloam_portable_avx512_tests "*Kernel.*" GLOAM_SIMD=portable_avx512)
add_unit_tests(production_shapes gloam_unit_tests "*InProduction.*")
add_unit_tests(units gloam_unit_tests "-*Kernel.*:*InProduction.*")

# It has a stand-in for the kernels' threads, and so is a program of its own.
add_executable(gloam_task_tests task_counts.cpp)
target_link_libraries(gloam_task_tests PRIVATE gloam_kernels GTest::gtest_main)
add_unit_tests(task_counts gloam_task_tests "*")
