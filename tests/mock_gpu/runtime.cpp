#include "mock_gpu/runtime.h"

#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <chrono>
#include <fstream>
#include <utility>

#include "mock_gpu/memory.h"
#include "mock_gpu/trace.h"

namespace gloam::mock {
namespace {

using c10::Device;
using c10::DeviceIndex;
using c10::Stream;
using Clock = std::chrono::steady_clock;

constexpr c10::DeviceType kType = c10::DeviceType::PrivateUse1;

DeviceIndex opened_index = 0;
std::atomic<int64_t> waits = 0;
std::atomic<c10::StreamId> streams = 0;
thread_local DeviceIndex current_index = 0;
thread_local c10::StreamId current_stream = 0;

Stream stream_of(Device device, c10::StreamId id) {
  return Stream(Stream::UNSAFE, device.has_index() ? device : Device(kType, current_index), id);
}

// An event is the time at which it was recorded.
class Guard : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return kType; }
  DeviceIndex deviceCount() const noexcept override { return kDeviceCount; }
  Device getDevice() const override { return {kType, current_index}; }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current_index = device.index();
  }
  Device exchangeDevice(Device device) const override {
    const Device before = getDevice();
    setDevice(device);
    return before;
  }
  void synchronizeDevice(DeviceIndex /*index*/) const override { note_wait("device"); }

  Stream getStream(Device device) const override { return stream_of(device, current_stream); }
  Stream getDefaultStream(Device device) const override { return stream_of(device, 0); }
  Stream getNewStream(Device device, int /*priority*/) const override { return stream_of(device, ++streams); }
  Stream getStreamFromGlobalPool(Device device, bool /*urgent*/) const override { return getNewStream(device, 0); }
  Stream exchangeStream(Stream stream) const override {
    return stream_of(stream.device(), std::exchange(current_stream, stream.id()));
  }
  bool queryStream(const Stream& /*stream*/) const override { return true; }
  void synchronizeStream(const Stream& /*stream*/) const override { note_wait("stream"); }

  void record(void** event, const Stream& /*stream*/, DeviceIndex /*index*/, c10::EventFlag /*flag*/) const override {
    if (*event == nullptr) *event = new Clock::time_point;
    time_of(*event) = Clock::now();
  }
  void destroyEvent(void* event, DeviceIndex /*index*/) const noexcept override {
    delete static_cast<Clock::time_point*>(event);
  }
  void block(void* /*event*/, const Stream& /*stream*/) const override {}
  bool queryEvent(void* /*event*/) const override { return true; }
  void synchronizeEvent(void* /*event*/) const override { note_wait("event"); }
  double elapsedTime(void* first, void* second, DeviceIndex /*index*/) const override {
    return std::chrono::duration<double, std::milli>(time_of(second) - time_of(first)).count();
  }

 private:
  static Clock::time_point& time_of(void* event) { return *static_cast<Clock::time_point*>(event); }
};

class Hooks : public at::PrivateUse1HooksInterface {
 public:
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex index) const override { return index == opened_index; }
  DeviceIndex deviceCount() const override { return kDeviceCount; }
  DeviceIndex getCurrentDevice() const override { return current_index; }
  Device getDeviceFromPtr(void* /*data*/) const override { return opened_device(); }
  bool isPinnedPtr(const void* data) const override { return is_pinned(data); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator(); }
};

}  // namespace

void open_runtime(int index) {
  opened_index = current_index = static_cast<DeviceIndex>(index);
  c10::register_privateuse1_backend("mock");
  const c10::impl::DeviceGuardImplRegistrar registrar(kType, new Guard);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  c10::SetAllocator(kType, &device_allocator());
}

Device opened_device() { return {kType, opened_index}; }

kernels::cuda::Card opened_card() {
  const char* chosen = std::getenv("GLOAM_MOCK_CARD");
  const std::string name = chosen != nullptr ? chosen : "sm_90";
  TORCH_CHECK(name == "sm_80" || name == "sm_90", "GLOAM_MOCK_CARD is sm_80 or sm_90, not ", name);
  if (name == "sm_80") return {80, int64_t{163} * 1024};
  return {90, int64_t{227} * 1024};
}

void check_is_opened(Device device) {
  const Device used = device.has_index() ? device : Device(kType, current_index);
  TORCH_CHECK(used == opened_device(), "This process has opened ", opened_device(), ", but uses ", used);
}

void note_wait(std::string_view cause) {
  ++waits;
  trace("wait", cause, {.launches = 0});
  static const char* const kLog = std::getenv("GLOAM_MOCK_WAITS");
  if (kLog != nullptr) std::ofstream(kLog, std::ios::app) << std::string(cause) + '\n';
}

int64_t wait_count() { return waits; }

}  // namespace gloam::mock
