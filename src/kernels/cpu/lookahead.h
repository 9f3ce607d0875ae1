// Kernels name the memory that they will read next, and their tiles fetch it while they multiply. The processor's own
// prefetcher cannot: the rows of a block are short and far apart, and gathered ones follow no pattern.
#pragma once

#include <bit>
#include <vector>

#include "kernels/cpu/simd.h"
#include "kernels/matrix.h"

namespace gloam::kernels {

class Lookahead {
 public:
  Lookahead() = default;
  Lookahead(const Lookahead&) = delete;
  Lookahead& operator=(const Lookahead&) = delete;
  ~Lookahead() = default;

  // Forgets what has not been fetched.
  void clear() { pieces_ = {starts_.data(), starts_.data()}; }

  void add(const void* start, int64_t bytes) {
    const auto first = std::bit_cast<uintptr_t>(start);
    int64_t count = pieces_.end - starts_.data();
    for (uintptr_t at = first - first % kLineBytes; at < first + bytes && count < kMostPieces; at += kPieceBytes) {
      starts_[count++] = at;
    }
    pieces_.end = starts_.data() + count;
  }

  // One of `parts` even shares of a matrix. Nibbles have no address, and are left out.
  void add(const Matrix& matrix, int64_t parts = 1, int64_t part = 0) {
    const bool by_rows = matrix.column_stride == 1;
    const int64_t bytes = (by_rows ? matrix.columns : matrix.rows) * bytes_of(matrix.element);
    if (bytes == 0) return;
    const Range lines = share(by_rows ? matrix.rows : matrix.columns, parts, part);
    for (int64_t line = lines.begin; line < lines.end; ++line) {
      add(by_rows ? matrix.address(line, 0) : matrix.address(0, line), bytes);
    }
  }

  Pieces* pieces() { return &pieces_; }

 private:
  static constexpr int64_t kMostPieces = 2048;  // more would not stay in the L2 cache, and are left out

  std::vector<uintptr_t> starts_ = std::vector<uintptr_t>(kMostPieces);
  Pieces pieces_{starts_.data(), starts_.data()};
};

}  // namespace gloam::kernels
