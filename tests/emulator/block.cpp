#include "emulator/block.h"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <numeric>
#include <utility>

namespace gloam::emulator {
namespace {

constexpr size_t kSharedAlignment = 1024;
constexpr uint32_t kOrders = 2 * kLanes;
constexpr int kHost = -1;

// Stacks are kept from launch to launch.
std::array<Fiber, kMostThreads> fibers;

}  // namespace

void poison(void* memory, size_t bytes) {
  auto* poisoned = static_cast<uint8_t*>(memory);
  for (size_t byte = 0; byte < bytes; ++byte) poisoned[byte] = byte % 2 == 0 ? 0xFF : 0x7F;
}

void Block::Release::operator()(void* memory) const { std::free(memory); }

Block::Block(const Grid& grid) : grid_(grid) {  // NOLINT(*-random-generator-seed): `run` seeds it
  if (grid.threads <= 0 || grid.threads > kMostThreads || grid.threads % kLanes != 0) {
    throw Fault("a block has 1 to 32 whole warps, not " + std::to_string(grid.threads) + " threads");
  }
  void* memory = nullptr;
  if (posix_memalign(&memory, kSharedAlignment, grid.shared_bytes) != 0) throw std::bad_alloc();
  shared_.reset(memory);
  ranking_.resize(grid.threads / kLanes);
}

void Block::run(int index, uint64_t seed) {
  std::seed_seq seeds{seed, seed >> 32U, static_cast<uint64_t>(index)};
  random_.seed(seeds);
  index_ = index;
  interrupts_ = random_() % 4 == 0;
  delays_copies_ = random_() % 8 != 0;
  std::iota(ranking_.begin(), ranking_.end(), 0);
  std::ranges::shuffle(ranking_, random_);
  warps_.assign(ranking_.size(), {});
  for (Warp& each : warps_) each.order = random_() % kOrders;
  live_warps_ = static_cast<int>(warps_.size());
  barriers_.fill({});
  poison(shared_.get(), grid_.shared_bytes);
  for (int thread = 0; thread < grid_.threads; ++thread) fibers[thread].restart(run_thread);

  running_block = this;
  thread_ = next_thread();
  host_.switch_to(fibers[thread_]);
  running_block = nullptr;

  if (fault_.empty() && live_warps_ > 0) fault_ = "deadlock:" + describe_waits();
  if (!fault_.empty()) throw Fault("block " + std::to_string(index) + ": " + fault_);
}

void Block::run_thread() {
  Block& block = current();
  block.grid_.run_thread(block.shared_.get());
  block.end_thread();
}

void Block::end_thread() {
  warp().ended |= lane_bit();
  if (warp().ended == ~0U) {
    --live_warps_;
    open_if_complete(barriers_[0]);
  }
  warp().ready &= ~lane_bit();
  pass_turn();
}

int Block::next_thread_of(int warp_index) const {
  const Warp& chosen = warps_[warp_index];
  const uint32_t lanes = std::rotr(chosen.ready, static_cast<int>(chosen.order));
  const int step = chosen.order < kLanes ? std::countr_zero(lanes) : kLanes - 1 - std::countl_zero(lanes);
  return warp_index * kLanes + static_cast<int>((chosen.order + step) % kLanes);
}

int Block::next_thread() {
  for (const int warp_index : ranking_) {
    Warp& candidate = warps_[warp_index];
    for (uint32_t lanes = candidate.polling; lanes != 0; lanes &= lanes - 1) {
      const auto lane = static_cast<unsigned>(std::countr_zero(lanes));
      if (!(*candidate.conditions[lane])()) continue;
      candidate.polling &= ~(1U << lane);
      candidate.ready |= 1U << lane;
    }
    if (candidate.ready != 0 && !candidate.at_barrier) return next_thread_of(warp_index);
  }
  return kHost;
}

void Block::pass_turn() {
  const int previous = thread_;
  const bool warp_goes_on = !std::exchange(turn_is_over_, false) && warp().ready != 0;
  thread_ = warp_goes_on ? next_thread_of(previous / kLanes) : next_thread();
  if (thread_ != previous) fibers[previous].switch_to(thread_ == kHost ? host_ : fibers[thread_]);
}

void Block::gather(Instruction instruction, Site site) {
  Warp& own = warp();
  if (own.gathered == 0) {
    own.instruction = instruction;
    own.site = site;
  } else if (own.instruction != instruction || own.site.line != site.line) {
    fail("the warp has diverged: other lanes are at " + own.site.text(), site);
  }
  own.gathered |= lane_bit();
  own.ready &= ~lane_bit();
  if (own.gathered == ~0U) {
    instruction(thread_ / kLanes * kLanes);
    own.gathered = 0;
    own.ready = ~0U;
    own.order = random_() % kOrders;
    if (interrupts_ && random_() % 8 == 0) {
      std::ranges::shuffle(ranking_, random_);
      turn_is_over_ = true;
    }
  }
  pass_turn();
}

struct Block::Arrival {
  int number;
  int threads;
  bool waits;
  Site site;

  static void execute(Lanes<Arrival> lanes) {
    const Arrival& first = lanes.front();
    for (const Arrival& other : lanes) {
      if (other.number != first.number || other.threads != first.threads) {
        current().fail("the lanes of a warp name different barriers", first.site);
      }
    }
    current().arrive(first.number, first.threads, first.waits, first.site);
  }
};

void Block::join_barrier(int number, int threads, bool waits, Site site) {
  execute(Arrival{number, threads, waits, site}, site);
}

void Block::arrive(int number, int threads, bool waits, Site site) {
  Barrier& barrier = barriers_.at(number);
  const uint32_t warp_bit = 1U << static_cast<unsigned>(thread_ / kLanes);
  if (barrier.warps != 0 && (barrier.threads != threads || (number == 0 && barrier.site != site))) {
    fail("mismatched barriers: other warps are at " + barrier.site.text(), site);
  }
  if ((barrier.warps & warp_bit) != 0) fail("a warp arrives twice before the barrier opens", site);
  barrier.warps |= warp_bit;
  if (waits) barrier.waiting |= warp_bit;
  barrier.threads = threads;
  barrier.site = site;
  warp().at_barrier = waits;
  turn_is_over_ = true;
  open_if_complete(barrier);
}

void Block::open_if_complete(Barrier& barrier) {
  if (std::popcount(barrier.warps) < (barrier.threads == 0 ? live_warps_ : barrier.threads / kLanes)) return;
  for (uint32_t rest = barrier.waiting; rest != 0; rest &= rest - 1) warps_[std::countr_zero(rest)].at_barrier = false;
  barrier = {};
}

void Block::wait_until(const std::function<bool()>& condition, Site site) {
  if (condition()) return;
  Warp& own = warp();
  own.conditions[thread_ % kLanes] = &condition;
  own.polling |= lane_bit();
  own.ready &= ~lane_bit();
  if (own.gathered == 0) own.site = site;
  pass_turn();
}

void Block::check_shared(const void* address, size_t bytes, size_t alignment, Site site) {
  const uintptr_t offset = reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(shared_.get());
  if (offset > grid_.shared_bytes || offset + bytes > grid_.shared_bytes) fail("outside of shared memory", site);
  if (offset % alignment != 0) fail("a shared address is not aligned to " + std::to_string(alignment) + " bytes", site);
}

void Block::fail(const std::string& what, Site site) {
  fault_ = "thread " + std::to_string(thread_) + " at " + site.text() + ": " + what;
  fibers[thread_].switch_to(host_);
  std::abort();  // nothing resumes a thread that has failed
}

std::string Block::describe_waits() const {
  std::string text;
  for (size_t index = 0; index < warps_.size(); ++index) {
    const Warp& stuck = warps_[index];
    if (stuck.ended == ~0U) continue;
    text += "\n  warp " + std::to_string(index) + " waits at " + stuck.site.text();
    if (stuck.ended != 0) text += ", and " + std::to_string(std::popcount(stuck.ended)) + " of its lanes have ended";
  }
  return text;
}

}  // namespace gloam::emulator
