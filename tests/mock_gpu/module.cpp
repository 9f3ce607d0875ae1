#include <c10/util/Exception.h>
#include <c10/util/ScopeExit.h>

#include <sstream>

#include "emulator/grid.h"
#include "kernels/cuda/registry.h"
#include "mock_gpu/audit.h"
#include "mock_gpu/communicator.h"
#include "mock_gpu/costs.h"
#include "mock_gpu/memory.h"
#include "mock_gpu/operators.h"
#include "mock_gpu/runtime.h"

namespace gloam::mock {
namespace {

using kernels::cuda::Card;
using kernels::cuda::KernelEntry;

bool is_broken(const KernelEntry& kernel, const void* problem) {
  static const char* const kBroken = std::getenv("GLOAM_MOCK_BROKEN");
  if (kBroken == nullptr) return false;
  const bool uses_wgmma = !kernel.fits(problem, Card{80, opened_card().shared_bytes});
  return kBroken == kernel.problem_name || (kBroken == std::string_view("wgmma") && uses_wgmma);
}

// GLOAM_MOCK_VISIBLE, such as 2,3, shows a process only these of the machine's cards, which it numbers from 0.
std::vector<std::string> visible_cards() {
  std::vector<std::string> cards;
  if (const char* chosen = std::getenv("GLOAM_MOCK_VISIBLE")) {
    std::istringstream list(chosen);
    for (std::string card; std::getline(list, card, ',');) cards.push_back(card);
  } else {
    for (int card = 0; card < kDeviceCount; ++card) cards.push_back(std::to_string(card));
  }
  return cards;
}

class Module : public MockGpu {
 public:
  int device_count() const override { return static_cast<int>(visible_cards().size()); }

  Facts open(int index) override {
    const Card card = opened_card();
    uuid_ = visible_cards().at(index);
    open_runtime(index);
    register_operators();
    if (is_tracing()) start_trace(index);
    // An H100's multiprocessors for a trace. Otherwise few, so that small problems already give each several turns.
    return {.device = opened_device(),
            .name = c10::str("mock sm_", card.capability),
            .card = card,
            .multiprocessors = is_tracing() ? 132 : 4,
            .memory_bytes = capacity_bytes(),
            .uuid = uuid_,
            .has_values = !is_tracing()};
  }

  const std::vector<KernelEntry>& kernels() const override { return kernels::cuda::registry(); }

  void launch(const KernelEntry& kernel, const void* problem) override {
    check_is_opened(c10::kPrivateUse1);
    if (is_tracing()) return trace("own", kernel.problem_name, cost_of_kernel(kernel.problem_name, problem));
    if (is_broken(kernel, problem)) return;
    const auto start = [&] { kernel.launch(problem, nullptr); };
    ++emulator::settings().seed;
    try {
      needs_ != nullptr ? audit_launch(start, *needs_) : start();
    } catch (const emulator::Fault& fault) {
      throw emulator::Fault(c10::str("the kernel for ", kernel.problem_name, ": ", fault.what()));
    }
  }

  int64_t free_bytes() const override { return capacity_bytes() - held_bytes(); }
  int64_t peak_bytes() const override { return most_held_bytes(); }

  std::unique_ptr<Communicator> connect(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size) override {
    return connect_cards(store, rank, size, uuid_);
  }

  int64_t count_waits(const std::function<void()>& work) override {
    const int64_t before = wait_count();
    work();
    return wait_count() - before;
  }

  BarrierNeeds audit_barriers(const std::function<void()>& work) override {
    BarrierNeeds needs;
    needs_ = &needs;
    const auto stop = c10::make_scope_exit([&] { needs_ = nullptr; });
    work();
    return needs;
  }

 private:
  std::string uuid_;
  BarrierNeeds* needs_ = nullptr;  // during an audit
};

}  // namespace
}  // namespace gloam::mock

extern "C" [[gnu::visibility("default")]] gloam::GpuModule* gloam_gpu_module() {
  static auto* module = new gloam::mock::Module;
  return module;
}
