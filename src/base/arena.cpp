#include "base/arena.h"

#include <sys/mman.h>

#include <algorithm>

#include "base/error.h"

namespace gloam {
namespace {

constexpr size_t kAlignment = 64;
constexpr size_t kGrowth = size_t{4} << 30U;  // address space only: a page takes memory when it is first touched

}  // namespace

void* Arena::allocate(size_t bytes) {
  bytes = (std::max<size_t>(bytes, 1) + kAlignment - 1) / kAlignment * kAlignment;
  const std::scoped_lock lock(mutex_);
  const auto found = std::ranges::find_if(regions_, [&](const Region& region) { return region.has_room(bytes); });
  Region& region = found != regions_.end() ? *found : grow(bytes);
  void* block = region.take(bytes);
  blocks_.try_emplace(block, &region, bytes);
  return block;
}

bool Arena::release(void* block) {
  const std::scoped_lock lock(mutex_);
  const auto entry = blocks_.extract(block);
  if (entry.empty()) return false;
  const auto [region, bytes] = entry.mapped();
  region->add_gap(static_cast<char*>(block), bytes);
  return true;
}

Arena::Region& Arena::grow(size_t bytes) {
  // Under a limit on address space, the generous request can fail where the exact one does not.
  for (const size_t size : {std::max(bytes, kGrowth), bytes}) {
    void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) continue;
    madvise(start, size, MADV_HUGEPAGE);
    return regions_.emplace_back(static_cast<char*>(start), size);
  }
  fail("out of memory: no room for another ", human_bytes(static_cast<double>(bytes)),
       ". Lower --micro-batch-tokens or --max-length, or use --recompute layer.");
}

Arena::Region::Region(char* start, size_t bytes) : start_(start), bytes_(bytes) { add_gap(start, bytes); }

Arena::Region::~Region() { munmap(start_, bytes_); }

char* Arena::Region::take(size_t bytes) {
  const auto [room, start] = *gaps_by_size_.lower_bound({bytes, nullptr});
  remove_gap(gaps_.find(start));
  if (room > bytes) add_gap(start + bytes, room - bytes);
  return start;
}

void Arena::Region::add_gap(char* start, size_t bytes) {
  if (const auto next = gaps_.find(start + bytes); next != gaps_.end()) {
    bytes += next->second;
    remove_gap(next);
  }
  if (auto before = gaps_.lower_bound(start); before != gaps_.begin()) {
    --before;
    if (before->first + before->second == start) {
      start = before->first;
      bytes += before->second;
      remove_gap(before);
    }
  }
  gaps_.emplace(start, bytes);
  gaps_by_size_.emplace(bytes, start);
}

void Arena::Region::remove_gap(Gaps::iterator gap) {
  gaps_by_size_.erase({gap->second, gap->first});
  gaps_.erase(gap);
}

}  // namespace gloam
