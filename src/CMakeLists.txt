# Every .cpp file of a folder belongs to its library.
function(folder_sources variable)
  list(TRANSFORM ARGN APPEND "/*.cpp")
  file(GLOB sources CONFIGURE_DEPENDS ${ARGN})
  set(${variable} ${sources} PARENT_SCOPE)
endfunction()

# base/ and kernels/ see no torch header.
folder_sources(base_sources base)
add_library(gloam_base STATIC ${base_sources})
target_include_directories(gloam_base PUBLIC .)
target_include_directories(gloam_base SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
target_link_libraries(gloam_base PUBLIC nlohmann_json::nlohmann_json Threads::Threads ${CMAKE_DL_LIBS})

folder_sources(kernel_sources kernels/cpu kernels/cpu/attention kernels/cpu/precision)
add_library(gloam_kernels STATIC ${kernel_sources})
target_link_libraries(gloam_kernels PUBLIC gloam_base PRIVATE ${TORCH_OPENMP})
add_instruction_sets(gloam_kernels)

folder_sources(engine_sources tensor formats data device parallel ops ops/gpu ops/precision ops/reference model
               model/families model/layers optim objectives weights plan engine methods run tasks cli cli/commands
               cli/foreign cli/settings)
add_library(gloam_engine STATIC ${engine_sources})
target_link_libraries(gloam_engine PUBLIC gloam_kernels gloam_libtorch ${YAML_LIBRARY})
target_precompile_headers(gloam_engine PRIVATE <ATen/ATen.h> <ATen/core/grad_mode.h> <nlohmann/json.hpp> <filesystem> <ranges> <span>)
target_compile_options(gloam_engine INTERFACE -fPIC) # programs can use that header only if compiled alike
# This code only steers the kernels, so it is optimised for the time that it takes to build.
target_compile_options(gloam_engine PUBLIC $<$<CONFIG:Release>:-O1>)
# pip builds in folders that it then deletes, so a wheel's program may remember none of them.
if(SKBUILD)
  set(worker_location GLOAM_PYTHON="python3" GLOAM_PYTHON_PATH="python")
else()
  set(worker_location GLOAM_PYTHON="${Python_EXECUTABLE}" GLOAM_PYTHON_PATH="${PROJECT_SOURCE_DIR}/python")
endif()
set_source_files_properties(data/text_worker.cpp PROPERTIES COMPILE_DEFINITIONS "${worker_location}")
configure_file(base/version.h.in "${PROJECT_BINARY_DIR}/generated/base/version.h")
target_include_directories(gloam_engine PUBLIC "${PROJECT_BINARY_DIR}/generated" PRIVATE parallel/gloo_declarations)

add_executable(gloam main.cpp)
target_link_libraries(gloam PRIVATE gloam_engine)
target_precompile_headers(gloam REUSE_FROM gloam_engine)
set_target_properties(gloam PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")

# `import gloam` loads this module into Python, after checking that torch is the one named beside it.
add_library(gloam_ops MODULE bindings/library.cpp)
target_link_libraries(gloam_ops PRIVATE gloam_engine)
target_link_options(gloam_ops PRIVATE LINKER:--as-needed LINKER:--exclude-libs,ALL LINKER:--no-undefined)
target_precompile_headers(gloam_ops REUSE_FROM gloam_engine)
set_target_properties(gloam_ops PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}" DEFINE_SYMBOL "")
file(CONFIGURE OUTPUT "${PROJECT_BINARY_DIR}/torch-version.txt" CONTENT "${TORCH_WHEEL_VERSION}\n")

# The program loads this module from its own folder, and only to compute on a GPU.
if(GLOAM_HAS_CUDA)
  file(GLOB_RECURSE nvcc_sources CONFIGURE_DEPENDS kernels/cuda/*.cu device/cuda/*.cu)
  add_library(gloam_cuda_kernels OBJECT ${nvcc_sources})
  target_include_directories(gloam_cuda_kernels PUBLIC .)
  # Warning 177 is for the constants of a kernel whose version for this architecture is empty.
  target_compile_options(gloam_cuda_kernels PRIVATE --expt-relaxed-constexpr -diag-suppress=177 -Xptxas=-warn-spills)
  # Clang's tools cannot read nvcc's commands. They see the kernels as the emulator compiles them.
  set_target_properties(gloam_cuda_kernels PROPERTIES EXPORT_COMPILE_COMMANDS OFF)

  folder_sources(module_sources device/cuda)
  add_library(gloam_cuda MODULE ${module_sources})
  target_link_libraries(gloam_cuda PRIVATE gloam_cuda_kernels gloam_libtorch_cuda)
  target_compile_options(gloam_cuda PRIVATE -O1)
  set_target_properties(gloam_cuda PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}" LINKER_LANGUAGE CXX)
  add_dependencies(gloam gloam_cuda)
endif()
