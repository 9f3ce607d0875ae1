#include "emulator/copies.h"

#include <cstring>
#include <utility>

#include "emulator/block.h"

namespace gloam::emulator {

Copies& Copies::current() {
  static Copies copies;
  return copies;
}

void Copies::reset(int threads) {
  queues_.resize(threads);
  for (Queue& queue : queues_) {
    queue.under_way.clear();
    queue.group_ends.clear();
  }
  counters_.clear();
}

void Copies::Queue::land_before(int64_t position) {
  while (std::cmp_greater(under_way.size(), started - position)) {
    std::memcpy(under_way.front().to, under_way.front().bytes.data(), sizeof(CopiedBytes));
    under_way.pop_front();
  }
}

void Copies::start(int thread, void* to, const CopiedBytes& bytes) {
  Queue& queue = queues_[thread];
  poison(to, bytes.size());
  queue.under_way.push_back({to, bytes});
  ++queue.started;
  if (!Block::current().delays_copies()) queue.land_before(queue.started);
}

void Copies::commit(int thread) { queues_[thread].group_ends.push_back(queues_[thread].started); }

void Copies::wait(int thread, size_t pending_groups) {
  Queue& queue = queues_[thread];
  for (; queue.group_ends.size() > pending_groups; queue.group_ends.pop_front()) {
    queue.land_before(queue.group_ends.front());
  }
}

void Copies::Counter::count_one() {
  if (--missing > 0) return;
  missing = expected;
  ++phase;
}

void Copies::expect(const void* counter, int count) { counters_[counter] = {count, count, 0, {}}; }

void Copies::arrive(const void* counter) { counters_.at(counter).count_one(); }

void Copies::arrive_after_copies(int thread, const void* counter) {
  if (!Block::current().delays_copies()) return arrive(counter);
  counters_.at(counter).promises.push_back({thread, queues_[thread].started});
}

bool Copies::has_ended(const void* counter, int phase) {
  Counter& state = counters_.at(counter);
  const auto ended = [&] { return (state.phase - phase) % 2 != 0; };
  while (!ended() && std::cmp_greater_equal(state.promises.size(), state.missing)) {
    queues_[state.promises.front().thread].land_before(state.promises.front().position);
    state.promises.pop_front();
    state.count_one();
  }
  return ended();
}

}  // namespace gloam::emulator
