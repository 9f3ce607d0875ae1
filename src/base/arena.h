// Memory for large tensors. A step frees and allocates the same sizes again and again, and a fresh page costs as much
// as a small product, so freed blocks are kept and reused, best fit first, on huge pages.
#pragma once

#include <cstddef>
#include <map>
#include <mutex>
#include <set>
#include <unordered_map>
#include <vector>

namespace gloam {

class Arena {
 public:
  Arena() = default;
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  ~Arena();

  void* allocate(size_t bytes);
  // Returns false, and does nothing, for a block that is not from here.
  bool release(void* block);

 private:
  using Gaps = std::map<char*, size_t>;

  void grow(size_t bytes);
  void add_gap(char* start, size_t bytes);
  void remove_gap(Gaps::iterator gap);

  std::mutex mutex_;
  Gaps gaps_;  // no two are adjacent
  std::set<std::pair<size_t, char*>> gaps_by_size_;
  std::unordered_map<void*, size_t> blocks_;
  std::vector<std::pair<void*, size_t>> mappings_;
};

}  // namespace gloam
