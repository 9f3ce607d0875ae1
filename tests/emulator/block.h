// The threads of one block, and the order in which they run.
//
// A lane runs until it must wait, and a warp until none of its lanes can run. The warps have a random rank, and the
// first that can run does, so it gets as far ahead of the others as the kernel's barriers let it. In some blocks, warps
// are also interrupted at random.
#pragma once

#include <array>
#include <memory>
#include <random>
#include <span>
#include <vector>

#include "emulator/fiber.h"
#include "emulator/grid.h"

namespace gloam::emulator {

inline constexpr int kLanes = 32;
inline constexpr int kMostThreads = 1024;

template <typename Operands>
using Lanes = std::span<Operands, kLanes>;

// NaN as float32, as bfloat16 and as FP8, and far out of range as an index.
void poison(void* memory, size_t bytes);

// All but `run` is for the running thread to call.
class Block {
 public:
  explicit Block(const Grid& grid);

  void run(int index, uint64_t seed);

  static Block& current() { return *running_block; }
  int index() const { return index_; }
  int thread() const { return thread_; }

  // Returns the lane's operands once all lanes of the warp have come, and `Operands::execute` has had those of all.
  template <typename Operands>
  Operands& execute(const Operands& own, Site site) {
    static std::array<Operands, kMostThreads> operands;
    Operands& slot = operands[thread_] = own;
    gather([](int first_thread) { Operands::execute(Lanes<Operands>(&operands[first_thread], kLanes)); }, site);
    return slot;
  }

  // Barrier 0 is for all threads that have not ended, and takes no count.
  void join_barrier(int number, int threads, bool waits, Site site);

  // Returns once `condition` holds. It is tested whenever the warp could have a turn.
  void wait_until(const std::function<bool()>& condition, Site site);

  void check_shared(const void* address, size_t bytes, size_t alignment, Site site);
  [[noreturn]] void fail(const std::string& what, Site site);

  // Whether copies land as late as they may, or else at once.
  bool delays_copies() const { return delays_copies_; }

 private:
  using Instruction = void (*)(int first_thread);

  // Sets of lanes have a bit for each.
  struct Warp {
    uint32_t ready = ~0U;
    uint32_t gathered = 0;
    uint32_t polling = 0;
    uint32_t ended = 0;
    uint32_t order = 0;  // lanes take turns round from order % 32: upwards if it is below 32, or else downwards
    bool at_barrier = false;
    Instruction instruction = nullptr;
    Site site{"", 0};  // of the latest wait
    std::array<const std::function<bool()>*, kLanes> conditions{};
  };

  struct Barrier {
    uint32_t warps = 0;    // that have arrived
    uint32_t waiting = 0;  // those of them that wait
    int threads = 0;
    Site site{"", 0};
  };

  struct Arrival;

  struct Release {
    void operator()(void* memory) const;
  };

  static void run_thread();

  Warp& warp() { return warps_[thread_ / kLanes]; }
  uint32_t lane_bit() const { return 1U << static_cast<unsigned>(thread_ % kLanes); }
  int next_thread_of(int warp_index) const;
  int next_thread();
  void pass_turn();
  void gather(Instruction instruction, Site site);
  void arrive(int number, int threads, bool waits, Site site);
  void open_if_complete(Barrier& barrier);
  void end_thread();
  std::string describe_waits() const;

  static inline Block* running_block = nullptr;

  const Grid& grid_;
  std::unique_ptr<void, Release> shared_;
  Fiber host_;
  std::vector<Warp> warps_;
  std::vector<int> ranking_;
  std::array<Barrier, 16> barriers_;
  std::minstd_rand random_;
  int index_ = 0;
  int thread_ = 0;
  int live_warps_ = 0;
  bool turn_is_over_ = false;
  bool interrupts_ = false;
  bool delays_copies_ = true;
  std::string fault_;
};

}  // namespace gloam::emulator
