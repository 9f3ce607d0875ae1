// Prints the rates of the conversions to and from FP8 blocks beside memcpy's, on one thread and far beyond the caches.
//
//   gloam_float8_benchmark
#include "ops/precision/float8.h"

#include <cstring>
#include <ctime>
#include <iostream>

#include "base/text.h"
#include "formats/fp8_form.h"
#include "ops/backend.h"

namespace gloam {
namespace {

// Of the best of several runs, in processor time, which other processes disturb least.
double gigabytes_per_second(const Tensor& counted, const std::function<void()>& work) {
  constexpr int kRuns = 12;
  double best = INFINITY;
  for (int run = 0; run < kRuns; ++run) {
    const std::clock_t start = std::clock();
    work();
    best = std::min(best, static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC);
  }
  return 1e-9 * static_cast<double>(counted.nbytes()) / best;
}

void run() {
  ops::prepare_cpu(1);
  const Tensor matrix = at::randn({6144, 16384});  // GLM-5's o_proj
  const Stored codes = quantize(matrix, kPublishedBlock);
  const Stored plain = Stored::float8_blocks(matrix, codes.scales, kPublishedBlock);
  const Tensor narrow = plain.values.to(at::kBFloat16);
  const Tensor copy = at::empty_like(narrow);

  const double copying =
      gigabytes_per_second(copy, [&] { std::memcpy(copy.data_ptr(), narrow.const_data_ptr(), copy.nbytes()); });
  const auto print = [&](std::string_view name, double rate) {
    std::cout << name << ": " << fixed(rate, 1) << " GB/s, " << fixed(rate / copying, 2) << " of memcpy's\n";
  };
  std::cout << ops::kFloat32Kernels.describe() << "\nmemcpy: " << fixed(copying, 1) << " GB/s\n";
  print("FP8 to bfloat16, bytes written", gigabytes_per_second(narrow, [&] { ops::converted(codes, at::kBFloat16); }));
  print("FP8 to float32, bytes written",
        gigabytes_per_second(plain.values, [&] { ops::converted(codes, at::kFloat); }));
  print("float32 to FP8, bytes read", gigabytes_per_second(plain.values, [&] { ops::encoded(plain); }));
}

}  // namespace
}  // namespace gloam

int main() { gloam::run(); }
