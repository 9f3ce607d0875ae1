#include "kernels/cpu/simd.h"

#include <string>
#include <vector>

#include "base/error.h"
#include "base/machine.h"

namespace gloam::kernels {

extern const Simd kSimdBaseline;
#ifdef __x86_64__
extern const Simd kSimdAvx2;
extern const Simd kSimdAvx512;
extern const Simd kSimdAvx512Bf16;
#endif

namespace {

// Fastest first.
std::vector<const Simd*> supported() {
  std::vector<const Simd*> sets;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    sets.push_back(&kSimdAvx512);
    // AMD's cores take a bfloat16 pair in the time of one float. Intel's gain nothing by it outside their AMX units.
    if (__builtin_cpu_supports("avx512bf16")) {
      sets.insert(__builtin_cpu_is("amd") ? sets.begin() : sets.end(), &kSimdAvx512Bf16);
      // Without AMX, LibTorch falls back on AVX-512, which lets any such processor test this set.
      static Simd with_matrix_unit = kSimdAvx512Bf16;
      with_matrix_unit.name = kMatrixUnitSet;
      sets.insert(__builtin_cpu_supports("amx-bf16") ? sets.begin() : sets.end(), &with_matrix_unit);
    }
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) sets.push_back(&kSimdAvx2);
#endif
  sets.push_back(&kSimdBaseline);
  return sets;
}

const Simd* choose() {
  const auto wanted = environment("GLOAM_SIMD");
  std::vector<std::string> names;
  for (const Simd* set : supported()) {
    if (!wanted || *wanted == set->name) return set;
    names.emplace_back(set->name);
  }
  fail("GLOAM_SIMD is ", wanted.value_or(""), ", but this processor runs only ", join(names), ".");
}

}  // namespace

const Simd& simd() {
  static const Simd* const kChosen = choose();
  return *kChosen;
}

}  // namespace gloam::kernels
