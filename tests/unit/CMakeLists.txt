add_library(gloam_test_support STATIC checks.cpp inputs.cpp)
target_include_directories(gloam_test_support INTERFACE ..)
target_link_libraries(gloam_test_support PUBLIC gloam_engine GTest::gtest)
target_precompile_headers(gloam_test_support REUSE_FROM gloam_engine)

file(GLOB test_sources CONFIGURE_DEPENDS *_test.cpp)
add_executable(gloam_unit_tests main.cpp ${test_sources})
target_link_libraries(gloam_unit_tests PRIVATE gloam_test_support)
target_precompile_headers(gloam_unit_tests REUSE_FROM gloam_engine)
set_target_properties(gloam_unit_tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")

# Idle threads sleep, because some tests start more of them than a small machine has cores.
function(add_unit_tests name filter)
  add_test(NAME ${name} COMMAND gloam_unit_tests --gtest_brief=1 --gtest_filter=${filter})
  set(environment OMP_WAIT_POLICY=passive ${ARGN})
  set_tests_properties(${name} PROPERTIES ENVIRONMENT "${environment}" SKIP_RETURN_CODE 77 TIMEOUT 300)
endfunction()

# A suite's name says how it runs: *Kernel once for each instruction set, and all others on the fastest.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(instruction_sets sse2 avx2 avx512 avx512bf16)
else()
  set(instruction_sets neon)
endif()
foreach(name IN LISTS instruction_sets)
  add_unit_tests(kernels_${name} "*Kernel.*" GLOAM_SIMD=${name})
endforeach()
add_unit_tests(production_shapes "*InProduction.*")
add_unit_tests(units "-*Kernel.*:*InProduction.*")
