#include "mock_gpu/aliases.h"

#include <c10/core/CPUAllocator.h>

#include <algorithm>

#include "mock_gpu/arguments.h"
#include "mock_gpu/memory.h"

namespace gloam::mock {
namespace {

void copy_layout(const at::Tensor& from, const at::Tensor& to) {
  to.unsafeGetTensorImpl()->set_sizes_and_strides(from.sizes(), from.strides(), from.storage_offset());
}

at::Tensor laid_out_like(const at::Tensor& model, c10::Storage storage, c10::DispatchKey key) {
  at::Tensor tensor =
      at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(key), model.dtype());
  copy_layout(model, tensor);
  return tensor;
}

c10::Storage storage_over(c10::DataPtr data, size_t bytes, c10::Allocator* allocator) {
  return {c10::Storage::use_byte_size_t(), bytes, std::move(data), allocator, /*resizable=*/true};
}

// Leaves `host` as an alias of the memory that it owned.
c10::DataPtr take_memory(const c10::Storage& host) {
  return adopt(host.set_data_ptr({host.mutable_data(), c10::kCPU}), host.nbytes());
}

}  // namespace

c10::IValue Aliases::on_host(const c10::IValue& argument) {
  if (argument.isDevice()) return c10::Device(c10::kCPU);
  return change_tensors(argument, [&](const at::Tensor& tensor) { return host_tensor(tensor); });
}

c10::IValue Aliases::on_device(const c10::IValue& result) {
  return change_tensors(result, [&](const at::Tensor& tensor) { return device_tensor(tensor); });
}

at::Tensor Aliases::host_tensor(const at::Tensor& tensor) {
  if (tensor.is_cpu()) return passed_on_.emplace_back(tensor);
  for (const auto& [device, host] : tensors_) {
    if (device.is_same(tensor)) return host;
  }
  tensors_.push_back({tensor, laid_out_like(tensor, host_storage(tensor.storage()), c10::DispatchKey::CPU)});
  return tensors_.back().host;
}

c10::Storage Aliases::host_storage(const c10::Storage& storage) {
  for (const auto& [device, host] : storages_) {
    if (device.is_alias_of(storage)) return host;
  }
  storages_.push_back(
      {storage, storage_over({storage.mutable_data(), c10::kCPU}, storage.nbytes(), c10::GetDefaultCPUAllocator())});
  return storages_.back().host;
}

void Aliases::write_back() {
  for (const auto& [device, host] : storages_) {
    if (host.data() == device.data()) continue;
    device.set_data_ptr_noswap(take_memory(host));
    device.set_nbytes(host.nbytes());
  }
  for (const auto& [device, host] : tensors_) {
    if (!device.storage().is_alias_of(device_storage(host.storage()))) {
      device.unsafeGetTensorImpl()->set_storage_keep_dtype(device_storage(host.storage()));
    }
    if (host.sizes() != device.sizes() || host.strides() != device.strides() ||
        host.storage_offset() != device.storage_offset()) {
      copy_layout(host, device);
    }
  }
}

at::Tensor Aliases::device_tensor(const at::Tensor& tensor) {
  if (std::ranges::any_of(passed_on_, [&](const at::Tensor& own) { return own.is_same(tensor); })) return tensor;
  for (const auto& [device, host] : tensors_) {
    if (host.is_same(tensor)) return device;
  }
  return laid_out_like(tensor, device_storage(tensor.storage()), c10::DispatchKey::PrivateUse1);
}

c10::Storage Aliases::device_storage(const c10::Storage& storage) {
  for (const auto& [device, host] : storages_) {
    if (host.is_alias_of(storage)) return device;
  }
  storages_.push_back({storage_over(take_memory(storage), storage.nbytes(), &device_allocator()), storage});
  return storages_.back().device;
}

}  // namespace gloam::mock
