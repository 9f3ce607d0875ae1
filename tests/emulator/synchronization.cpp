// The primitives that make threads wait: barriers, copies and counters of arrivals.
#include "emulator/block.h"
#include "emulator/primitives.h"

namespace gloam::kernels::cuda {
namespace {

using emulator::Block;
using emulator::Copies;

struct Meeting {
  static void execute(emulator::Lanes<Meeting> /*lanes*/) {}
};

bool is_kept(Site barrier) {
  const emulator::Settings& settings = emulator::settings();
  if (settings.barriers != nullptr) settings.barriers->insert(barrier);
  return settings.dropped != barrier;
}

void join_numbered_barrier(int number, int threads, bool waits, Site site) {
  if (number < 1 || number > 15 || threads <= 0 || threads % kWarp != 0) {
    Block::current().fail("a barrier has a number from 1 to 15, and counts whole warps", site);
  }
  Block::current().join_barrier(number, threads, waits, site);
}

void check_initialized(const Arrivals& arrivals, Site site) {
  if (!Copies::current().knows(&arrivals)) Block::current().fail("expect_arrivals has not been called yet", site);
}

}  // namespace

int thread_index() { return Block::current().thread(); }
int block_index() { return Block::current().index(); }

void sync_block(Site site) {
  if (is_kept(site)) Block::current().join_barrier(0, 0, true, site);
}

void sync_warp(Site site) {
  if (emulator::settings().dropped != site) Block::current().execute(Meeting{}, site);
}

void sync_barrier(int number, int threads, Site site) {
  if (is_kept(site)) join_numbered_barrier(number, threads, true, site);
}

void arrive_at_barrier(int number, int threads, Site site) { join_numbered_barrier(number, threads, false, site); }

void start_copy(void* to, const void* from, const emulator::CopiedBytes& bytes, Site site) {
  Block& block = Block::current();
  block.check_shared(to, bytes.size(), bytes.size(), site);
  if (reinterpret_cast<uintptr_t>(from) % bytes.size() != 0) block.fail("the source is not aligned to 16 bytes", site);
  Copies::current().start(block.thread(), to, bytes);
}

void commit_copies() { Copies::current().commit(thread_index()); }

void wait_for_groups(int pending, Site site) {
  if (is_kept(site)) Copies::current().wait(thread_index(), pending);
}

void expect_arrivals(Arrivals& arrivals, int count, Site site) {
  Block::current().check_shared(&arrivals, sizeof(Arrivals), alignof(Arrivals), site);
  Copies::current().expect(&arrivals, count);
}

void arrive(Arrivals& arrivals, Site site) {
  check_initialized(arrivals, site);
  Copies::current().arrive(&arrivals);
}

void arrive_after_copies(Arrivals& arrivals, Site site) {
  check_initialized(arrivals, site);
  Copies::current().arrive_after_copies(thread_index(), &arrivals);
}

void prolong_phase(Arrivals& arrivals, const void* tile, Site site) {
  check_initialized(arrivals, site);
  Block::current().check_shared(tile, sizeof(BFloat16) * kCopiedRows * kCopiedColumns, 1024, site);
  Copies::current().expect_one_more(&arrivals);
  Copies::current().arrive_after_copies(thread_index(), &arrivals);
}

void wait_for_phase(Arrivals& arrivals, int phase, Site site) {
  check_initialized(arrivals, site);
  if (is_kept(site)) Block::current().wait_until([&] { return Copies::current().has_ended(&arrivals, phase); }, site);
}

}  // namespace gloam::kernels::cuda
