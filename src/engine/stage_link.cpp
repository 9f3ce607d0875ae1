#include "engine/stage_link.h"

#include "device/gpu.h"

namespace gloam {
namespace {

// A tensor's row of the header: its type (or kUndefined), its number of dimensions, and its shape.
constexpr int64_t kHeaderWidth = 6;
constexpr int64_t kUndefined = -1;

}  // namespace

void StageLink::send(const Tensors& tensors) {
  flush();
  std::vector<int64_t> header;
  for (const Tensor& tensor : tensors) {
    Shape row{kUndefined};
    if (tensor.defined()) {
      row = {static_cast<int64_t>(tensor.scalar_type()), tensor.dim()};
      row.insert(row.end(), tensor.sizes().begin(), tensor.sizes().end());
    }
    row.resize(kHeaderWidth);
    header.insert(header.end(), row.begin(), row.end());
  }
  const int64_t to = pipeline_->rank() + step_;
  sends_.push_back(pipeline_->start_send(index_tensor(header), to, tag(0)));
  for (size_t index = 0; index < tensors.size(); ++index) {
    if (tensors[index].defined()) sends_.push_back(pipeline_->start_send(tensors[index], to, tag(index + 1)));
  }
}

Tensors StageLink::receive(size_t count) const {
  const int64_t from = pipeline_->rank() - step_;
  const Tensor header = at::empty({static_cast<int64_t>(count), kHeaderWidth}, at::kLong);
  pipeline_->receive(header, from, tag(0));
  Tensors tensors(count);
  for (size_t index = 0; index < count; ++index) {
    const Shape row = to_vector(header[static_cast<int64_t>(index)]);
    if (row[0] == kUndefined) continue;
    tensors[index] = at::empty(at::IntArrayRef(row).slice(2, row[1]),
                               at::device(compute_device()).dtype(static_cast<at::ScalarType>(row[0])));
    pipeline_->receive(tensors[index], from, tag(index + 1));
  }
  return tensors;
}

void StageLink::send_held() {
  if (!held_.empty()) send(std::exchange(held_, {}));
}

void StageLink::flush() {
  for (Pending& pending : sends_) pending.wait();
  sends_.clear();
}

}  // namespace gloam
