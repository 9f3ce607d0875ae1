// CPU tensors over the memory of the mock device's, for one call of a CPU kernel.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <vector>

namespace gloam::mock {

class Aliases {
 public:
  // An argument, with the CPU in place of the device. What shared memory before still does.
  c10::IValue on_host(const c10::IValue& argument);

  // Hands on to the device's tensors any change of size that the kernel has made to their aliases.
  void write_back();

  // A result, on the device. An alias turns back into its tensor, and a view of one into a view of that.
  c10::IValue on_device(const c10::IValue& result);

 private:
  template <typename Thing>
  struct References {
    Thing device;
    Thing host;
  };

  at::Tensor host_tensor(const at::Tensor& tensor);
  c10::Storage host_storage(const c10::Storage& storage);
  at::Tensor device_tensor(const at::Tensor& tensor);
  c10::Storage device_storage(const c10::Storage& storage);

  std::vector<References<at::Tensor>> tensors_;
  std::vector<References<c10::Storage>> storages_;
  std::vector<at::Tensor> passed_on_;  // arguments that were on the CPU all along
};

}  // namespace gloam::mock
