// The asynchronous copies of one block, and the counters of arrivals that they report to.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <vector>

namespace gloam::emulator {

using CopiedBytes = std::array<uint8_t, 16>;

// Nothing lands before a wait demands it. Until then its destination is poisoned, so both a read that is too early and
// a copy over what is still being read show in the result.
class Copies {
 public:
  void reset(int threads);

  void start(int thread, void* to, const CopiedBytes& bytes);
  void commit(int thread);
  void wait(int thread, size_t pending_groups);

  // A counter is known by its address.
  void expect(const void* counter, int count);
  bool knows(const void* counter) const { return counters_.contains(counter); }
  void expect_one_more(const void* counter) { ++counters_.at(counter).missing; }  // in this phase
  void arrive(const void* counter);
  void arrive_after_copies(int thread, const void* counter);
  // Lands the copies that the phase waits for, if it waits for nothing else.
  bool has_ended(const void* counter, int phase);

  static Copies& current();

 private:
  struct Copy {
    void* to;
    CopiedBytes bytes;
  };

  // Positions count all the copies that the thread has started.
  struct Queue {
    std::deque<Copy> under_way;
    int64_t started = 0;
    std::deque<int64_t> group_ends;

    void land_before(int64_t position);
  };

  struct Promise {
    int thread;
    int64_t position;
  };

  struct Counter {
    int expected = 0;
    int missing = 0;
    int phase = 0;
    std::deque<Promise> promises;

    void count_one();
  };

  std::vector<Queue> queues_;
  std::map<const void*, Counter> counters_;
};

}  // namespace gloam::emulator
