#include "parallel/group.h"

#include <atomic>
#include <numeric>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "parallel/backlog.h"
#include "parallel/device_channel.h"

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

Pending start_on(DeviceChannel& channel, const Tensors& buffers, const DeviceChannel::Queue& queue) {
  return communicate([&] { return channel.start(buffers, queue); });
}

Pending start_exchange(DeviceChannel& channel, Communicator::Messages sent, Communicator::Messages received) {
  Tensors buffers;
  for (Communicator::Messages* messages : {&sent, &received}) {
    std::erase_if(*messages, [](const Communicator::Message& message) { return message.bytes.numel() == 0; });
    for (const Communicator::Message& message : *messages) buffers.push_back(message.bytes);
  }
  return start_on(channel, buffers,
                  [&](Communicator& gpus, c10::Stream stream) { gpus.exchange(sent, received, stream); });
}

// Part r is for rank r, or from it.
Communicator::Messages by_rank(const Tensors& parts) {
  Communicator::Messages messages;
  for (const Tensor& part : parts) messages.push_back({part, static_cast<int>(messages.size())});
  return messages;
}

// Counts of rows like those of `rows`.
Counts in_bytes(Counts counts, const Tensor& rows) {
  const int64_t row_bytes = c10::multiply_integers(rows.sizes().slice(1)) * rows.element_size();
  for (int64_t& count : counts) count *= row_bytes;
  return counts;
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

bool is_waiting_for_ranks() { return waiting || backlog().oldest().has_value(); }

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

Pending Group::start_all_reduce(const Tensor& tensor, Reduction reduction) const {
  if (alone() || tensor.numel() == 0) return {};
  if (goes_between_gpus(tensor)) {
    require(tensor.is_contiguous(), "cannot reduce a tensor with strides ", tensor.strides(), ". Please report this.");
    return start_on(*device_.collectives, {tensor.detach()},
                    [&](Communicator& gpus, c10::Stream stream) { gpus.all_reduce(tensor, reduction, stream); });
  }
  c10d::AllreduceOptions options;
  options.reduceOp = reduction == Reduction::kSum ? c10d::ReduceOp::SUM : c10d::ReduceOp::MAX;
  Tensors tensors{tensor.detach().cpu()};
  const Pending exchange = start([&] { return backend_->allreduce(tensors, options); });
  return tensor.is_cpu() ? exchange : then_copy(exchange, tensors[0], tensor);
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
  Counts input_bytes = in_bytes(sent, rows);
  Counts output_bytes = in_bytes(received, rows);
  if (goes_between_gpus(into)) {
    return start_exchange(*device_.collectives, by_rank(bytes_of(rows.contiguous()).split_with_sizes(input_bytes)),
                          by_rank(bytes_of(into).split_with_sizes(output_bytes)));
  }
  const bool staged = !into.is_cpu();
  Tensor input = bytes_of(rows.cpu().contiguous());
  Tensor output = staged ? at::empty({static_cast<int64_t>(into.nbytes())}, at::kByte) : bytes_of(into);
  const Pending exchange = start([&] { return backend_->alltoall_base(output, input, output_bytes, input_bytes); });
  return staged ? then_copy(exchange, output, bytes_of(into)) : exchange;
}

Tensor Group::all_to_all(const Tensor& rows, const Counts& sent, const Counts& received) const {
  if (alone()) return rows;
  const Tensor result = at::empty(resized(rows.sizes(), 0, total(received)), rows.options());
  start_all_to_all(rows, sent, result, received).wait();
  return result;
}

Pending Group::start_all_gather(const Tensor& rows, const Counts& counts, const Tensor& into) const {
  if (alone()) return start_all_to_all(rows, counts, into, counts);
  if (!goes_between_gpus(into)) {  // Gloo's own all-gather wants equal parts
    return start_all_to_all(at::cat(Tensors(size_, rows.cpu())), Counts(size_, rows.size(0)), into, counts);
  }
  const Tensor own = bytes_of(rows.contiguous());
  const Tensor all = bytes_of(into);
  if (all.numel() == 0) return {};
  if (counts == Counts(size_, counts.front())) {
    return start_on(*device_.collectives, {own, all},
                    [&](Communicator& gpus, c10::Stream stream) { gpus.all_gather(own, all, stream); });
  }
  // So does NCCL's, but it can send one buffer to every rank.
  return start_exchange(*device_.collectives, by_rank(Tensors(size_, own)),
                        by_rank(all.split_with_sizes(in_bytes(counts, rows))));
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

// NCCL's own reduce-scatter moves as many bytes, but adds in an order of its choosing, and rounds at each rank.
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
  const auto peer = static_cast<int>(to);
  if (goes_between_gpus(tensor)) {
    return start_exchange(channel_for(rank_, to), {{bytes_of(tensor.contiguous()), peer}}, {});
  }
  Tensors tensors{bytes_of(tensor.cpu().contiguous())};
  return start([&] { return backend_->send(tensors, peer, tag); });
}

void Group::receive(const Tensor& into, int64_t from, int tag) const {
  if (into.numel() == 0) return;
  const auto peer = static_cast<int>(from);
  if (goes_between_gpus(into)) return start_exchange(channel_for(from, rank_), {}, {{bytes_of(into), peer}}).wait();
  const bool staged = !into.is_cpu();
  Tensors tensors{staged ? at::empty({static_cast<int64_t>(into.nbytes())}, at::kByte) : bytes_of(into)};
  start([&] { return backend_->recv(tensors, peer, tag); }).wait();
  if (staged) bytes_of(into).copy_(tensors[0]);
}

}  // namespace gloam
