#include <c10/util/Exception.h>
#include <c10/util/ScopeExit.h>

#include <sstream>

#include "emulator/grid.h"
#include "kernels/cuda/registry.h"
#include "mock_gpu/audit.h"
#include "mock_gpu/communicator.h"
#include "mock_gpu/memory.h"
#include "mock_gpu/operators.h"
#include "mock_gpu/runtime.h"

namespace gloam::mock {
namespace {

using kernels::cuda::Card;
using kernels::cuda::KernelEntry;

Card chosen_card() {
  const char* chosen = std::getenv("GLOAM_MOCK_CARD");
  const std::string name = chosen != nullptr ? chosen : "sm_80";
  TORCH_CHECK(name == "sm_80" || name == "sm_90", "GLOAM_MOCK_CARD is sm_80 or sm_90, not ", name);
  return name == "sm_80" ? Card{80, int64_t{163} * 1024} : Card{90, int64_t{227} * 1024};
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
    const Card card = chosen_card();
    uuid_ = visible_cards().at(index);
    open_runtime(index);
    register_operators();
    // Few multiprocessors, so that small problems already give each several turns.
    return {opened_device(), c10::str("mock sm_", card.capability), card, 4, capacity_bytes(), uuid_};
  }

  const std::vector<KernelEntry>& kernels() const override { return kernels::cuda::registry(); }

  void launch(const KernelEntry& kernel, const void* problem) override {
    check_is_opened(c10::kPrivateUse1);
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

  int64_t host_waits() const override { return wait_count(); }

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
