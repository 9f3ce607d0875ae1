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

  void add(const void* start, int64_t bytes) { add_lines(start, bytes, 1, 0); }

  // One of `parts` even shares of a matrix. Nibbles have no address, and are left out.
  void add(const Matrix& matrix, int64_t parts = 1, int64_t part = 0) {
    const Matrix lines = matrix.column_stride == 1 ? matrix : matrix.transposed();
    const Range own = parts == 1 ? Range{0, lines.rows} : share(lines.rows, parts, part);
    const int64_t size = bytes_of(matrix.element);
    add_lines(lines.address(own.begin, 0), lines.columns * size, own.size(), lines.row_stride * size);
  }

  Pieces* pieces() { return &pieces_; }

 private:
  static constexpr int64_t kMostPieces = 2048;  // more would not stay in the L2 cache, and are left out

  // `count` runs of so many bytes, `stride` bytes apart.
  void add_lines(const void* start, int64_t bytes, int64_t count, int64_t stride) {
    if (bytes == 0) return;
    int64_t listed = pieces_.end - starts_.data();
    for (auto first = std::bit_cast<uintptr_t>(start); count > 0; --count, first += stride) {
      for (uintptr_t at = first - first % kLineBytes; at < first + bytes && listed < kMostPieces; at += kPieceBytes) {
        starts_[listed++] = at;
      }
    }
    pieces_.end = starts_.data() + listed;
  }

  std::vector<uintptr_t> starts_ = std::vector<uintptr_t>(kMostPieces);
  Pieces pieces_{starts_.data(), starts_.data()};
};

}  // namespace gloam::kernels
