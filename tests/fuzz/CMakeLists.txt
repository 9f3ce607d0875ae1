# The harnesses are always compiled, so that they keep up with the code. Only scripts/fuzz links them.
file(GLOB harnesses CONFIGURE_DEPENDS *_fuzzer.cpp)
add_library(gloam_fuzz_harnesses OBJECT harness.cpp ${harnesses})
target_link_libraries(gloam_fuzz_harnesses PRIVATE gloam_engine)
target_precompile_headers(gloam_fuzz_harnesses REUSE_FROM gloam_engine)
if(NOT CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
  return()
endif()

# Sources that parse, once more with coverage and sanitizers. They are linked first, and so replace the engine's.
function(add_instrumented name)
  list(TRANSFORM ARGN REPLACE ".+" "${PROJECT_SOURCE_DIR}/src/\\0.cpp")
  add_library(${name} OBJECT EXCLUDE_FROM_ALL ${ARGN})
  target_link_libraries(${name} PRIVATE gloam_engine)
  target_compile_options(${name} PRIVATE -fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all
                                         -D_GLIBCXX_ASSERTIONS)
  set_target_properties(${name} PROPERTIES EXPORT_COMPILE_COMMANDS OFF) # or clang-tidy would read them twice
endfunction()

add_instrumented(gloam_fuzz_readers base/json cli/options cli/recipe_file cli/values data/token_rows formats/checkpoint
                 formats/config formats/fused_experts formats/peft formats/safetensors formats/tensor_files)
target_precompile_headers(gloam_fuzz_readers PRIVATE <ATen/ATen.h> <nlohmann/json.hpp> <filesystem> <ranges> <span>)

# Those that do arithmetic on a config's values.
add_instrumented(gloam_fuzz_layers model/layers/connection model/layers/delta_attention model/families/glm5_next
                 model/layers/grouped_attention model/index_pattern model/layers/indexer model/layers/latent_attention model/layers/mamba model/model
                 model/layers/rope model/layers/sigmoid_router weights/whole_modules)
target_precompile_headers(gloam_fuzz_layers REUSE_FROM gloam_fuzz_readers)

function(add_fuzzer name)
  add_executable(${name} EXCLUDE_FROM_ALL $<TARGET_OBJECTS:gloam_fuzz_readers> ${ARGN}
                 "$<FILTER:$<TARGET_OBJECTS:gloam_fuzz_harnesses>,INCLUDE,/(harness|${name})\\.cpp>")
  target_link_libraries(${name} PRIVATE gloam_engine)
  target_link_options(${name} PRIVATE -fsanitize=fuzzer,address,undefined)
  set_target_properties(${name} PROPERTIES LINKER_LANGUAGE CXX)
endfunction()

add_fuzzer(tensors_fuzzer)
add_fuzzer(texts_fuzzer)
add_fuzzer(configs_fuzzer $<TARGET_OBJECTS:gloam_fuzz_layers>)
