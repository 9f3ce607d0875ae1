file(GLOB test_sources CONFIGURE_DEPENDS *_test.cpp)
add_executable(gloam_gpu_tests main.cpp on_gpu.cpp ${test_sources})
target_link_libraries(gloam_gpu_tests PRIVATE gloam_test_support)
target_precompile_headers(gloam_gpu_tests REUSE_FROM gloam_engine)
set_target_properties(gloam_gpu_tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")

function(add_emulated_tests name card module filter)
  add_test(NAME ${name}_${card} COMMAND gloam_gpu_tests --gtest_brief=1 --gtest_filter=${filter})
  set(environment OMP_NUM_THREADS=1 GLOAM_MOCK_CARD=${card} GLOAM_GPU_MODULE=$<TARGET_FILE:${module}> ${ARGN})
  set_tests_properties(${name}_${card} PROPERTIES ENVIRONMENT "${environment}" TIMEOUT 900)
endfunction()

# Suites named *Barriers launch each kernel many times over, and so run without the sanitizers.
foreach(card sm_80 sm_90)
  add_emulated_tests(emulated ${card} gloam_sanitized_gpu "-*Barriers.*" "LD_PRELOAD=${SANITIZER_RUNTIME}"
                     ASAN_OPTIONS=detect_leaks=0:detect_stack_use_after_return=0)
  add_emulated_tests(barriers ${card} gloam_mock_gpu "*Barriers.*")
  set_tests_properties(barriers_${card} PROPERTIES LABELS slow)
endforeach()

# For test_registers.py.
file(CONFIGURE OUTPUT "${PROJECT_BINARY_DIR}/cuda-architectures.txt" CONTENT "@CMAKE_CUDA_ARCHITECTURES@\n" @ONLY)
