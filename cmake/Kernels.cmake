# The innermost loops, once for an instruction set with so many lanes and vector registers. Its flags follow.
function(add_instruction_set library name table lanes registers)
  cmake_path(SET sources NORMALIZE "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/../src")
  add_library(gloam_simd_${name} OBJECT "${sources}/kernels/cpu/simd/table.cpp")
  target_include_directories(gloam_simd_${name} PRIVATE "${sources}")
  target_compile_definitions(gloam_simd_${name} PRIVATE GLOAM_TABLE=${table} GLOAM_TABLE_NAME="${name}"
                                                        GLOAM_LANES=${lanes} GLOAM_REGISTERS=${registers})
  target_compile_options(gloam_simd_${name} PRIVATE -O3 -ffp-contract=fast -Wno-psabi ${ARGN})
  target_sources(${library} PRIVATE $<TARGET_OBJECTS:gloam_simd_${name}>)
endfunction()

function(add_instruction_sets library)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    add_instruction_set(${library} sse2 kSimdBaseline 4 16)
    add_instruction_set(${library} avx2 kSimdAvx2 8 16 -mavx2 -mfma)
    add_instruction_set(${library} avx512 kSimdAvx512 16 32 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma
                        -mprefer-vector-width=512)
  else()
    add_instruction_set(${library} neon kSimdBaseline 4 32)
  endif()
endfunction()
