// Half-open ranges of indices, and the ways in which work is cut into them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace gloam {

struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
  bool empty() const { return end <= begin; }
  bool contains(int64_t index) const { return begin <= index && index < end; }
  Range shifted(int64_t offset) const { return {begin + offset, end + offset}; }
  Range scaled(int64_t factor) const { return {begin * factor, end * factor}; }
  Range overlap(Range other) const {
    const int64_t first = std::max(begin, other.begin);
    return {first, std::max(first, std::min(end, other.end))};
  }
  bool operator==(const Range&) const = default;
};

constexpr int64_t ceil_div(int64_t value, int64_t divisor) { return (value + divisor - 1) / divisor; }
constexpr int64_t round_up(int64_t value, int64_t multiple) { return ceil_div(value, multiple) * multiple; }

// One of `parts` shares of [0, size). Shares differ by at most one, and the longer ones come first.
inline Range share(int64_t size, int64_t parts, int64_t part) {
  const auto start = [&](int64_t index) { return index * (size / parts) + std::min(index, size % parts); };
  return {start(part), start(part + 1)};
}

// `whole` in pieces of `step`. The last may be shorter.
inline std::vector<Range> pieces(Range whole, int64_t step) {
  std::vector<Range> result;
  for (int64_t at = whole.begin; at < whole.end; at += step) result.push_back({at, std::min(at + step, whole.end)});
  return result;
}

}  // namespace gloam
