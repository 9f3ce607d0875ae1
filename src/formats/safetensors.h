// One safetensors file: reading it in place, and the header for writing one.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>

#include "base/files.h"
#include "tensor/tensor.h"

namespace gloam {

struct Quantization;

struct TensorInfo {
  std::string name;
  at::ScalarType type;
  Shape shape;
  bool tuned = false;  // gloam has changed it, so a later narrowing must not round the change away
  std::shared_ptr<const Quantization> quantized{};  // if several tensors of the files store it: see formats/schemes.h

  int64_t bytes() const { return c10::multiply_integers(shape) * static_cast<int64_t>(at::elementSize(type)); }
};

// A tensor in a mapped file.
class MappedTensor {
 public:
  // Where a part's elements lie among the whole tensor's.
  struct Strided {
    Shape strides;
    int64_t offset;
  };

  MappedTensor(TensorInfo info, std::shared_ptr<const MappedFile> file, std::string_view bytes)
      : info_(std::move(info)), file_(std::move(file)), bytes_(bytes) {}

  const TensorInfo& info() const { return info_; }
  std::string_view bytes() const { return bytes_; }

  // Reads nothing yet. The pages are read-only, so the file cannot change through the tensor.
  Tensor view() const;

  // Some of its elements, as a tensor of their own. A view of that is a copy, unless they are contiguous.
  MappedTensor part(std::string name, Shape shape, Strided elements) const;

  // A matrix of bytes, as int32 words.
  MappedTensor as_words() const {
    return {{info_.name, at::kInt, {info_.shape[0], info_.shape[1] / 4}}, file_, bytes_};
  }

  // For a tensor that has been copied elsewhere: its pages need not stay resident.
  void release() const {
    if (!part_) file_->release(bytes_);
  }

 private:
  TensorInfo info_;
  std::shared_ptr<const MappedFile> file_;
  std::string_view bytes_;
  std::optional<Strided> part_;
};

using MappedTensors = std::map<std::string, MappedTensor>;

// Checks the header against the file's size, and reads no data.
MappedTensors read_safetensors(const fs::path& path);

// What a file starts with, if the data of `tensors` follows in this order.
std::string safetensors_header(const std::vector<TensorInfo>& tensors);

}  // namespace gloam
