#include "parallel/group.h"

#include <atomic>
#include <numeric>
#include <torch/csrc/distributed/c10d/Backend.hpp>

namespace gloam {
namespace {

std::atomic<bool> waiting = false;

template <typename Action>
auto communicate(const Action& action) {
  try {
    return action();
  } catch (const c10::Error& error) {
    throw CommunicationError(error.what_without_backtrace());
  } catch (const std::runtime_error& error) {
    throw CommunicationError(error.what());
  }
}

template <typename Start>
Pending start(const Start& begin) {
  return Pending([work = communicate(begin)] { communicate([&] { return work->wait(); }); });
}

Tensor bytes_of(const Tensor& contiguous) {
  return contiguous.numel() == 0 ? at::empty({0}, contiguous.options().dtype(at::kByte))
                                 : contiguous.detach().view({-1}).view(at::kByte);
}

// Finishes an exchange into a stand-in on the host, and then copies it to the device.
Pending then_copy(Pending exchange, const Tensor& stand_in, const Tensor& into) {
  return Pending([=]() mutable {
    exchange.wait();
    into.detach().copy_(stand_in);
  });
}

int64_t total(const Counts& counts) { return std::reduce(counts.begin(), counts.end()); }

}  // namespace

bool is_waiting_for_ranks() { return waiting; }

void Pending::wait() {
  if (!wait_) return;
  waiting = true;  // and it stays so if the wait fails
  std::exchange(wait_, nullptr)();
  waiting = false;
}

Counts even_counts(int64_t size, int64_t ranks) {
  Counts counts(ranks);
  for (int64_t rank = 0; rank < ranks; ++rank) counts[rank] = share(size, ranks, rank).size();
  return counts;
}

Group::Group(std::shared_ptr<c10d::Backend> backend)
    : backend_(std::move(backend)), rank_(backend_->getRank()), size_(backend_->getSize()) {}

c10d::Backend& Group::backend_for(const Tensor& tensor) const {
  return tensor.is_cpu() ? *backend_ : *device_.collectives;
}

c10d::Backend& Group::backend_for(const Tensor& message, int64_t from, int64_t to) const {
  if (message.is_cpu()) return *backend_;
  return from < to ? *device_.upward : *device_.downward;
}

Pending Group::start_all_reduce(const Tensor& tensor, Reduction reduction) const {
  if (alone() || tensor.numel() == 0) return {};
  c10d::AllreduceOptions options;
  options.reduceOp = reduction == Reduction::kSum ? c10d::ReduceOp::SUM : c10d::ReduceOp::MAX;
  const bool staged = goes_through_host(tensor);
  Tensors tensors{staged ? tensor.detach().cpu() : tensor.detach()};
  const Pending exchange = start([&] { return backend_for(tensors[0]).allreduce(tensors, options); });
  return staged ? then_copy(exchange, tensors[0], tensor) : exchange;
}

Tensor Group::all_reduce(const Tensor& tensor, Reduction reduction) const {
  if (alone()) return tensor;
  const Tensor result = tensor.clone(at::MemoryFormat::Contiguous);
  start_all_reduce(result, reduction).wait();
  return result;
}

Pending Group::start_all_to_all(const Tensor& rows, const Counts& sent, const Tensor& into,
                                const Counts& received) const {
  if (alone()) {
    into.copy_(rows);
    return {};
  }
  const int64_t row_bytes = c10::multiply_integers(rows.sizes().slice(1)) * rows.element_size();
  const auto in_bytes = [&](Counts counts) {
    for (int64_t& count : counts) count *= row_bytes;
    return counts;
  };
  const bool staged = goes_through_host(rows);
  Tensor input = bytes_of((staged ? rows.cpu() : rows).contiguous());
  Tensor output = staged ? at::empty({static_cast<int64_t>(into.nbytes())}, at::kByte) : bytes_of(into);
  Counts input_bytes = in_bytes(sent);
  Counts output_bytes = in_bytes(received);
  const Pending exchange =
      start([&] { return backend_for(input).alltoall_base(output, input, output_bytes, input_bytes); });
  return staged ? then_copy(exchange, output, bytes_of(into)) : exchange;
}

Tensor Group::all_to_all(const Tensor& rows, const Counts& sent, const Counts& received) const {
  if (alone()) return rows;
  const Tensor result = at::empty(resized(rows.sizes(), 0, total(received)), rows.options());
  start_all_to_all(rows, sent, result, received).wait();
  return result;
}

// Gloo's own all-gather and reduce-scatter want equal parts, so both are built on all-to-all.
Pending Group::start_all_gather(const Tensor& rows, const Counts& counts, const Tensor& into) const {
  return start_all_to_all(at::cat(Tensors(size_, rows)), Counts(size_, rows.size(0)), into, counts);
}

Tensor Group::all_gather(const Tensor& rows, const Counts& counts) const {
  if (alone()) return rows;
  const Tensor result = at::empty(resized(rows.sizes(), 0, total(counts)), rows.options());
  start_all_gather(rows, counts, result).wait();
  return result;
}

std::vector<std::string> Group::all_gather(const std::string& text) const {
  const Counts lengths = to_vector(all_gather(index_tensor({std::ssize(text)}), Counts(size_, 1)));
  const Tensor own = at::empty({std::ssize(text)}, at::kByte);
  std::ranges::copy(text, static_cast<char*>(own.data_ptr()));
  std::vector<std::string> texts;
  for (const Tensor& part : all_gather(own, lengths).split_with_sizes(lengths)) {
    texts.emplace_back(static_cast<const char*>(part.const_data_ptr()), part.numel());
  }
  return texts;
}

Tensor Group::reduce_scatter(const Tensor& rows, const Counts& counts) const {
  if (alone()) return rows;
  const int64_t own = counts.at(rank_);
  const Tensor parts = all_to_all(rows, counts, Counts(size_, own));
  const Tensor sum = rows_of(parts, {0, own}).to(at::kFloat, /*non_blocking=*/false, /*copy=*/true);
  for (int64_t rank = 1; rank < size_; ++rank) sum.add_(rows_of(parts, Range{rank, rank + 1}.scaled(own)));
  return sum.to(rows.scalar_type());
}

Pending Group::start_send(const Tensor& tensor, int64_t to, int tag) const {
  if (tensor.numel() == 0) return {};
  Tensors tensors{bytes_of((goes_through_host(tensor) ? tensor.cpu() : tensor).contiguous())};
  return start([&] { return backend_for(tensors[0], rank_, to).send(tensors, static_cast<int>(to), tag); });
}

void Group::receive(const Tensor& into, int64_t from, int tag) const {
  if (into.numel() == 0) return;
  const bool staged = goes_through_host(into);
  Tensors tensors{staged ? at::empty({static_cast<int64_t>(into.nbytes())}, at::kByte) : bytes_of(into)};
  start([&] { return backend_for(tensors[0], from, rank_).recv(tensors, static_cast<int>(from), tag); }).wait();
  if (staged) bytes_of(into).copy_(tensors[0]);
}

}  // namespace gloam
