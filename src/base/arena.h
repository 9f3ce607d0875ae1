// Memory for large tensors. A step frees and allocates the same sizes again and again, and a fresh page costs as much
// as a small matmul, so freed blocks are kept and reused, best fit first, on huge pages.
#pragma once

#include <cstddef>
#include <deque>
#include <map>
#include <mutex>
#include <set>
#include <unordered_map>

namespace gloam {

class Arena {
 public:
  void* allocate(size_t bytes);
  // Returns false, and does nothing, for a block that is not from here.
  bool release(void* block);

 private:
  // One mapping, and the gaps in it.
  class Region {
   public:
    Region(char* start, size_t bytes);
    Region(const Region&) = delete;
    Region& operator=(const Region&) = delete;
    ~Region();

    bool has_room(size_t bytes) const { return !gaps_by_size_.empty() && gaps_by_size_.rbegin()->first >= bytes; }
    char* take(size_t bytes);
    void add_gap(char* start, size_t bytes);

   private:
    using Gaps = std::map<char*, size_t>;

    void remove_gap(Gaps::iterator gap);

    char* start_;
    size_t bytes_;
    Gaps gaps_;  // no two are adjacent
    std::set<std::pair<size_t, char*>> gaps_by_size_;
  };

  Region& grow(size_t bytes);

  std::mutex mutex_;
  std::deque<Region> regions_;  // always tried oldest first, so that a step touches the pages that the last one did
  std::unordered_map<void*, std::pair<Region*, size_t>> blocks_;
};

}  // namespace gloam
