#include "weights/average.h"

#include "formats/peft.h"

namespace gloam {

Average::Average(const Weights& first, std::span<const fs::path> others) : first_(&first) {
  const std::vector<TensorInfo> tensors = first.list();
  for (const fs::path& folder : others) {
    require(fs::is_directory(folder), "--average ", folder.string(), ": there is no such folder.");
    require(
        !fs::exists(folder / kAdapterConfigFile), "--average ", folder.string(),
        " is an adapter, and the mean of factors is not that of their products. Merge each with `gloam export` first.");
    const Weights& other = others_.emplace_back(read_model_weights(folder, read_model_config(folder)));
    const auto refuse = [&](const std::string& name) {
      fail(name, " is not in ", folder.string(), " as it is in ", first.where(),
           ". --average takes checkpoints of one model.");
    };
    for (const TensorInfo& tensor : tensors) {
      if (const TensorInfo* theirs = other.find(tensor.name); theirs == nullptr || theirs->shape != tensor.shape) {
        refuse(tensor.name);
      }
    }
    for (const TensorInfo& tensor : other.list()) {
      if (first.find(tensor.name) == nullptr) refuse(tensor.name);
    }
  }
}

bool Average::is_same_in_all(const std::string& name) const {
  const Tensor values = first_->view(name).to_float32();
  const bool is_same =
      std::ranges::all_of(others_, [&](const Weights& other) { return other.view(name).to_float32().equal(values); });
  first_->release(name);
  for (const Weights& other : others_) other.release(name);
  return is_same;
}

Tensor Average::of(const std::string& name) const {
  Tensor sum = first_->view(name).to_float32().clone();
  first_->release(name);
  for (const Weights& other : others_) {
    sum += other.view(name).to_float32();
    other.release(name);
  }
  return sum.div_(std::ssize(others_) + 1);
}

}  // namespace gloam
