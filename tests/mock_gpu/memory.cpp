#include "mock_gpu/memory.h"

#include <c10/core/CPUAllocator.h>
#include <sys/mman.h>

#include <map>
#include <mutex>

#include "emulator/block.h"
#include "mock_gpu/runtime.h"
#include "mock_gpu/trace.h"

namespace gloam::mock {
namespace {

// The allocations of one kind of memory.
class Ledger {
 public:
  // The result keeps `host` alive, and is listed for as long.
  c10::DataPtr enter(c10::DataPtr host, size_t bytes, c10::Device device) {
    auto* data = static_cast<char*>(host.get());
    if (bytes == 0) return {nullptr, device};
    const std::scoped_lock lock(mutex_);
    sizes_[data] = bytes;
    held_ += static_cast<int64_t>(bytes);
    most_held_ = std::max(most_held_, held_);
    return {data, new Entry{*this, std::move(host)}, remove, device};
  }

  bool covers(const void* address) {
    const std::scoped_lock lock(mutex_);
    const auto after = sizes_.upper_bound(address);
    return after != sizes_.begin() && address < std::prev(after)->first + std::prev(after)->second;
  }

  std::vector<std::span<char>> list() {
    const std::scoped_lock lock(mutex_);
    std::vector<std::span<char>> spans;
    spans.reserve(sizes_.size());
    for (const auto& [data, bytes] : sizes_) spans.emplace_back(data, bytes);
    return spans;
  }

  int64_t held() {
    const std::scoped_lock lock(mutex_);
    return held_;
  }

  int64_t most_held() {
    const std::scoped_lock lock(mutex_);
    return most_held_;
  }

 private:
  struct Entry {
    Ledger& ledger;
    c10::DataPtr host;
  };

  static void remove(void* context) {
    const std::unique_ptr<Entry> entry(static_cast<Entry*>(context));
    Ledger& ledger = entry->ledger;
    const std::scoped_lock lock(ledger.mutex_);
    ledger.held_ -= static_cast<int64_t>(ledger.sizes_.extract(static_cast<char*>(entry->host.get())).mapped());
  }

  std::mutex mutex_;
  std::map<char*, size_t, std::less<>> sizes_;
  int64_t held_ = 0;
  int64_t most_held_ = 0;
};

// Never destroyed, since tensors may outlive this module's statics.
Ledger& device_ledger = *new Ledger;
Ledger& pinned_ledger = *new Ledger;

c10::DataPtr allocate_poisoned(size_t bytes) {
  c10::DataPtr host = c10::GetDefaultCPUAllocator()->allocate(bytes);
  emulator::poison(host.get(), bytes);
  return host;
}

// Zeros, which take up no memory until they are written.
c10::DataPtr allocate_untouched(size_t bytes) {
  if (bytes == 0) return {nullptr, c10::kCPU};
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  TORCH_CHECK(data != MAP_FAILED, "cannot reserve ", bytes, " bytes of addresses");
  return c10::InefficientStdFunctionContext::makeDataPtr(
      data, [bytes](void* mapped) { munmap(mapped, bytes); }, c10::kCPU);
}

class HostBacked : public c10::Allocator {
 public:
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
};

class DeviceAllocator : public HostBacked {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    return adopt(is_tracing() ? allocate_untouched(bytes) : allocate_poisoned(bytes), bytes);
  }
};

class PinnedAllocator : public HostBacked {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    return pinned_ledger.enter(allocate_poisoned(bytes), bytes, c10::kCPU);
  }
};

}  // namespace

c10::Allocator& device_allocator() {
  static auto* allocator = new DeviceAllocator;
  return *allocator;
}

c10::Allocator& pinned_allocator() {
  static auto* allocator = new PinnedAllocator;
  return *allocator;
}

bool is_pinned(const void* address) { return pinned_ledger.covers(address); }

c10::DataPtr adopt(c10::DataPtr host, size_t bytes) {
  TORCH_CHECK_WITH(OutOfMemoryError, held_bytes() + static_cast<int64_t>(bytes) <= capacity_bytes(),
                   "The mock GPU is out of memory. Tried to allocate ", bytes, " bytes.");
  return device_ledger.enter(std::move(host), bytes, opened_device());
}

int64_t capacity_bytes() {
  static const char* const kChosen = std::getenv("GLOAM_MOCK_BYTES");
  return kChosen != nullptr ? std::stoll(kChosen) : int64_t{80} << 30U;
}

int64_t held_bytes() { return device_ledger.held(); }
int64_t most_held_bytes() { return device_ledger.most_held(); }
std::vector<std::span<char>> device_allocations() { return device_ledger.list(); }

}  // namespace gloam::mock
