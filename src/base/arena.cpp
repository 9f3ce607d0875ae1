#include "base/arena.h"

#include <sys/mman.h>

#include <algorithm>

#include "base/error.h"

namespace gloam {
namespace {

constexpr size_t kAlignment = 64;
constexpr size_t kGrowth = size_t{4} << 30U;  // address space only: a page takes memory when it is first touched

}  // namespace

Arena::~Arena() {
  for (const auto& [start, bytes] : mappings_) munmap(start, bytes);
}

void* Arena::allocate(size_t bytes) {
  bytes = (std::max<size_t>(bytes, 1) + kAlignment - 1) / kAlignment * kAlignment;
  const std::scoped_lock lock(mutex_);
  if (gaps_by_size_.empty() || gaps_by_size_.rbegin()->first < bytes) grow(bytes);
  const auto [room, start] = *gaps_by_size_.lower_bound({bytes, nullptr});
  remove_gap(gaps_.find(start));
  if (room > bytes) add_gap(start + bytes, room - bytes);
  blocks_.emplace(start, bytes);
  return start;
}

bool Arena::release(void* block) {
  const std::scoped_lock lock(mutex_);
  const auto entry = blocks_.extract(block);
  if (entry) add_gap(static_cast<char*>(block), entry.mapped());
  return !entry.empty();
}

void Arena::grow(size_t bytes) {
  // Under a limit on address space, the generous request can fail where the exact one does not.
  for (const size_t size : {std::max(bytes, kGrowth), bytes}) {
    void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) continue;
    madvise(start, size, MADV_HUGEPAGE);
    mappings_.emplace_back(start, size);
    return add_gap(static_cast<char*>(start), size);
  }
  fail("out of memory: no room for another ", human_bytes(static_cast<double>(bytes)),
       ". Lower --micro-batch-tokens or --max-length, or use --recompute layer.");
}

void Arena::add_gap(char* start, size_t bytes) {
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

void Arena::remove_gap(Gaps::iterator gap) {
  gaps_by_size_.erase({gap->second, gap->first});
  gaps_.erase(gap);
}

}  // namespace gloam
