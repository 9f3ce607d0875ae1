# Sets GLOAM_HAS_CUDA if there are both nvcc and a CUDA wheel of torch, and then defines the target gloam_libtorch_cuda.
set(GLOAM_CUDA AUTO CACHE STRING "Build the module for NVIDIA GPUs: ON, OFF, or AUTO for wherever it can be built")

set(GLOAM_HAS_CUDA OFF)
if(NOT GLOAM_CUDA)
  return()
endif()
include(CheckLanguage)
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER OR NOT EXISTS "${TORCH_ROOT}/lib/libtorch_cuda.so")
  set(reason "GPUs need nvcc on the PATH, and a CUDA wheel of torch in ${Python_EXECUTABLE}.")
  if(NOT GLOAM_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "${reason}")
  endif()
  message(NOTICE "Building for CPUs only. ${reason}")
  unset(CMAKE_CUDA_COMPILER CACHE) # so that the next build looks again
  return()
endif()

# Hopper's kernels use instructions of sm_90a. An entry without -real has PTX too, which later cards compile.
execute_process(COMMAND "${CMAKE_CUDA_COMPILER}" --version OUTPUT_VARIABLE nvcc_banner COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCH "release ([0-9]+\\.[0-9]+)" nvcc_banner "${nvcc_banner}")
set(nvcc_release "${CMAKE_MATCH_1}")
set(architectures "80-real;90a-real;100")
if(nvcc_release VERSION_LESS 12.8 AND NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
  set(architectures "80;90a-real")
  message(NOTICE "nvcc ${nvcc_release} has no sm_100, which needs 12.8. Such cards will run the kernels of sm_80.")
endif()
set(CMAKE_CUDA_ARCHITECTURES "${architectures}" CACHE STRING "The GPUs to compile for")

set(GLOAM_HAS_CUDA ON)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
# CMake tries nvcc with g++ as the linker, which may not know the flags that are meant for another compiler.
set(CMAKE_EXE_LINKER_FLAGS "")
enable_language(CUDA)
unset(CMAKE_EXE_LINKER_FLAGS)
if(CMAKE_VERSION VERSION_LESS 3.25.2) # which does not know that nvcc has C++20
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()

add_library(gloam_libtorch_cuda INTERFACE)
# NCCL is not linked. Its symbols bind to the copy that libtorch_cuda loads, where a link could find the system's first.
target_include_directories(gloam_libtorch_cuda SYSTEM INTERFACE "${TORCH_ROOT}/../nvidia/nccl/include"
                                                                ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
# Nothing here calls most of libtorch_cuda, but loading it registers the operations.
target_link_libraries(gloam_libtorch_cuda INTERFACE gloam_libtorch -Wl,--no-as-needed "${TORCH_ROOT}/lib/libtorch_cuda.so"
                                                    "${TORCH_ROOT}/lib/libc10_cuda.so")
