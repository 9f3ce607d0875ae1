#pragma once

#include <cstdint>
#include <memory>
#include <new>

namespace gloam::kernels {

// Aligned float32 working memory that only grows. Its content is undefined after it grows.
class Scratch {
 public:
  float* reserve(int64_t count) {
    if (count > capacity_) {
      data_.reset();
      capacity_ = 0;
      data_.reset(new (kAlignment) float[count]);
      capacity_ = count;
    }
    return data_.get();
  }

  float* data() const { return data_.get(); }

 private:
  static constexpr std::align_val_t kAlignment{64};
  struct Free {
    void operator()(float* data) const { ::operator delete[](data, kAlignment); }
  };

  std::unique_ptr<float, Free> data_;
  int64_t capacity_ = 0;
};

}  // namespace gloam::kernels
