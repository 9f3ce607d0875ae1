# Defines the target gloam_libtorch from the torch wheel that Python_EXECUTABLE sees.
#
# The libraries are linked by path: with a CUDA wheel, find_package(Torch) fails on a machine with no CUDA toolkit.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "from importlib.metadata import distribution as d; t = d('torch'); print(t.locate_file('torch'), t.version, sep=';', end='')"
  OUTPUT_VARIABLE torch_facts
  RESULT_VARIABLE torch_status
  ERROR_QUIET)
if(NOT torch_status EQUAL 0)
  message(FATAL_ERROR "${Python_EXECUTABLE} has no torch. Install torch there, run scripts/build, or pass "
                      "-DPython_EXECUTABLE=... for a Python that has it.")
endif()
list(GET torch_facts 0 TORCH_ROOT)
list(GET torch_facts 1 TORCH_WHEEL_VERSION)
if(TORCH_WHEEL_VERSION VERSION_LESS 2.11)
  message(FATAL_ERROR "gloam needs torch 2.11 or later, and ${Python_EXECUTABLE} has ${TORCH_WHEEL_VERSION}.")
endif()

# The kernels must run on the very OpenMP runtime that torch loads: see src/kernels/cpu/threads.cpp.
file(GLOB TORCH_OPENMP "${TORCH_ROOT}/lib/libgomp*.so*" "${TORCH_ROOT}/../torch.libs/libgomp*.so*")
if(NOT TORCH_OPENMP)
  set(TORCH_OPENMP gomp)
endif()

add_library(gloam_libtorch INTERFACE)
target_include_directories(gloam_libtorch SYSTEM INTERFACE "${TORCH_ROOT}/include"
                                                           "${TORCH_ROOT}/include/torch/csrc/api/include")
target_link_libraries(gloam_libtorch INTERFACE "${TORCH_ROOT}/lib/libtorch_cpu.so" "${TORCH_ROOT}/lib/libc10.so")
# Clang 18 and later name some of the templates that older wheels export otherwise than the g++ that built them.
if(TORCH_WHEEL_VERSION VERSION_LESS 2.13)
  target_compile_options(gloam_libtorch INTERFACE $<$<COMPILE_LANG_AND_ID:CXX,Clang>:-fclang-abi-compat=17>)
endif()
# What libtorch_cpu itself needs is found through its own search path, when it is loaded.
target_link_options(gloam_libtorch INTERFACE LINKER:--allow-shlib-undefined)
