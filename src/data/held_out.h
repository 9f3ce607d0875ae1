// Which rows --eval-share holds out.
//
// Row n of a file draws the lot start + n * stride, modulo 2^64. The stride is the golden ratio, so any run of rows has
// its share to within a few rows, and no period in the data lines up with it. Neither other options nor rows that are
// appended later move a row across.
#pragma once

#include <cstdint>
#include <filesystem>

#include "base/random.h"

namespace gloam {

struct HeldOutRows {
  static constexpr uint64_t kStride = 0x9e3779b97f4a7c15U;

  // `share` is below 1.
  HeldOutRows(const std::filesystem::path& file, double share)
      : start(derive(0, file.filename().native())), below(static_cast<uint64_t>(share * 0x1p64)) {}

  bool include(int64_t number) const { return start + static_cast<uint64_t>(number) * kStride < below; }

  uint64_t start;
  uint64_t below;
};

}  // namespace gloam
