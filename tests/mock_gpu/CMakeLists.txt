file(GLOB device_sources CONFIGURE_DEPENDS *.cpp)
add_library(gloam_mock_device OBJECT ${device_sources})
target_link_libraries(gloam_mock_device PUBLIC gloam_emulator gloam_libtorch)
target_precompile_headers(gloam_mock_device PRIVATE <ATen/ATen.h> <torch/library.h>)
set_target_properties(gloam_mock_device PROPERTIES CXX_VISIBILITY_PRESET hidden)

file(GLOB_RECURSE kernel_sources CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/src/kernels/cuda/*.cu")
# Some constants of a kernel are only for nvcc.
set_source_files_properties(${kernel_sources} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS
                            "-Wno-unused-const-variable;--include=emulator/primitives.h")

# Builds NAME.so in the build folder. The flags that follow are for the kernels.
function(add_mock_gpu name)
  add_library(${name} MODULE ${kernel_sources})
  target_link_libraries(${name} PRIVATE gloam_mock_device)
  target_compile_options(${name} PRIVATE ${ARGN})
  target_link_options(${name} PRIVATE ${ARGN})
  set_target_properties(${name} PROPERTIES PREFIX "" CXX_VISIBILITY_PRESET hidden LIBRARY_OUTPUT_DIRECTORY
                                                                                  "${PROJECT_BINARY_DIR}")
endfunction()

add_mock_gpu(gloam_mock_gpu)

# A process that loads this one must have preloaded SANITIZER_RUNTIME.
set(sanitizers -g1 -fsanitize=address,alignment,bounds -fno-sanitize-recover=all)
if(CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
  list(APPEND sanitizers -shared-libsan)
  set(runtime libclang_rt.asan-${CMAKE_SYSTEM_PROCESSOR}.so)
else()
  set(runtime libasan.so)
endif()
add_mock_gpu(gloam_sanitized_gpu ${sanitizers})
set_target_properties(gloam_sanitized_gpu PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
execute_process(COMMAND "${CMAKE_CXX_COMPILER}" -print-file-name=${runtime} OUTPUT_VARIABLE runtime_path
                OUTPUT_STRIP_TRAILING_WHITESPACE)
set(SANITIZER_RUNTIME "${runtime_path}" PARENT_SCOPE)
