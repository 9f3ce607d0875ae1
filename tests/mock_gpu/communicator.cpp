#include "mock_gpu/communicator.h"

#include <ATen/ops/from_blob.h>
#include <ATen/ops/maximum.h>

#include <algorithm>
#include <fstream>
#include <optional>
#include <set>

#include "mock_gpu/runtime.h"
#include "mock_gpu/trace.h"

namespace gloam::mock {
namespace {

using at::Tensor;

constexpr size_t kPieceBytes = size_t{4} << 20U;  // a store takes no value of more than 8 MiB
constexpr std::chrono::hours kForever{24};

const std::set<at::ScalarType> kReducible{at::kInt, at::kLong, at::kBFloat16, at::kFloat, at::kDouble};

void check_buffer(const Tensor& tensor) {
  TORCH_CHECK(tensor.device() == opened_device(), "A communicator of ", opened_device(), " got a tensor on ",
              tensor.device());
  TORCH_CHECK(tensor.is_contiguous() && tensor.numel() > 0, "A communicator got a tensor of sizes ", tensor.sizes(),
              " and strides ", tensor.strides(), ", which is empty or not contiguous");
}

std::string describe_message(const Tensor& bytes) { return c10::str("message of ", bytes.nbytes(), " bytes"); }

// A call returns only when it is over, and a send is over only when it has been received. Between two ranks, parcels
// are matched by their order alone. Each has a label that the receiver must expect, where NCCL would hang.
class StoreCommunicator final : public Communicator {
 public:
  StoreCommunicator(c10::intrusive_ptr<c10d::Store> store, int rank, int size, const std::string& uuid)
      : store_(std::move(store)), rank_(rank), size_(size), given_(size), taken_(size) {
    note("connection");
    store_->set(c10::str("card/", rank), uuid);
    for (int peer = 0; peer < size; ++peer) {
      TORCH_CHECK(peer == rank || read(c10::str("card/", peer)) != uuid, "Ranks ", rank, " and ", peer,
                  " of a communicator have the same GPU");
    }
  }

  void all_reduce(const Tensor& values, Reduction reduction, c10::Stream stream) override {
    TORCH_CHECK(kReducible.contains(values.scalar_type()), "A communicator cannot reduce ", values.scalar_type());
    const std::string label = c10::str("all-reduce to the ", reduction == Reduction::kSum ? "sum" : "maximum", " of ",
                                       values.numel(), " ", values.scalar_type());
    begin(label, stream);
    for (int peer = 0; peer < size_; ++peer) give(label, values, peer);
    take(label, values, 0);
    for (int peer = 1; peer < size_; ++peer) take(label, values, peer, reduction);
  }

  void all_gather(const Tensor& own, const Tensor& all, c10::Stream stream) override {
    check_buffer(all);
    TORCH_CHECK(all.nbytes() == own.nbytes() * size_, "An all-gather of ", own.nbytes(), " bytes from each of ", size_,
                " ranks got room for ", all.nbytes());
    const std::string label = c10::str("all-gather of ", own.nbytes(), " bytes");
    begin(label, stream);
    for (int peer = 0; peer < size_; ++peer) give(label, own, peer);
    for (int peer = 0; peer < size_; ++peer) take(label, all.view({size_, -1})[peer], peer);
  }

  void exchange(const Messages& sent, const Messages& received, c10::Stream stream) override {
    begin(c10::str("exchange of ", sent.size(), " sent and ", received.size(), " received"), stream);
    const auto is_own = [&](const Message& message) { return message.peer == rank_; };
    TORCH_CHECK(std::ranges::count_if(sent, is_own) == std::ranges::count_if(received, is_own),
                "A rank's message to itself must be sent and received in one call");
    std::vector<std::string> parcels;
    parcels.reserve(sent.size());
    for (const auto& [bytes, peer] : sent) parcels.push_back(give(describe_message(bytes), bytes, peer));
    for (const auto& [bytes, peer] : received) {
      store_->set(take(describe_message(bytes), bytes, peer) + "/receipt", std::string("taken"));
    }
    for (const std::string& parcel : parcels) consume(parcel + "/receipt");
  }

  void check() const override {}  // no work outlasts its call

 private:
  void begin(const std::string& label, c10::Stream stream) const {
    check_is_opened(stream.device());
    note(label);
    trace("library", "an exchange between ranks", {});
  }

  void note(const std::string& label) const {
    static const char* const kLog = std::getenv("GLOAM_MOCK_EXCHANGES");
    if (kLog != nullptr) std::ofstream(kLog, std::ios::app) << c10::str(rank_, " ", label, "\n");
  }

  std::string read(const std::string& key) {
    store_->wait({key}, kForever);
    return store_->get_to_str(key);
  }

  std::string consume(const std::string& key) {
    std::string value = read(key);
    store_->deleteKey(key);
    return value;
  }

  // Only `give` and `take` touch values. They return the parcel's key.
  std::string give(const std::string& label, const Tensor& tensor, int peer) {
    check_buffer(tensor);
    std::string parcel = c10::str(rank_, "/", peer, "/", given_.at(peer)++);
    store_->set(parcel, label);
    if (peer != rank_) trace("link", label, {.bytes = static_cast<double>(tensor.nbytes()), .launches = 0});
    if (is_tracing()) return parcel;
    const std::string_view bytes(static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes());
    for (size_t at = 0; at < bytes.size(); at += kPieceBytes) {
      store_->set(c10::str(parcel, "/", at), std::string(bytes.substr(at, kPieceBytes)));
    }
    return parcel;
  }

  // Overwrites `into`, or reduces into it.
  std::string take(const std::string& label, const Tensor& into, int peer, std::optional<Reduction> reduction = {}) {
    check_buffer(into);
    std::string parcel = c10::str(peer, "/", rank_, "/", taken_.at(peer)++);
    const std::string theirs = consume(parcel);
    TORCH_CHECK(theirs == label, "Rank ", rank_, " of a communicator is in its ", label, ", but rank ", peer,
                " in its ", theirs);
    if (is_tracing()) return parcel;
    std::string bytes;
    while (bytes.size() < into.nbytes()) bytes += consume(c10::str(parcel, "/", bytes.size()));
    const Tensor arrived = at::from_blob(bytes.data(), {into.numel()}, into.scalar_type());
    const Tensor held = at::from_blob(into.data_ptr(), {into.numel()}, into.scalar_type());
    if (!reduction) {
      held.copy_(arrived);
    } else {
      held.copy_(*reduction == Reduction::kSum ? held.add(arrived) : at::maximum(held, arrived));
    }
    return parcel;
  }

  c10::intrusive_ptr<c10d::Store> store_;
  int rank_;
  int size_;
  std::vector<int64_t> given_;  // the number of parcels so far, by peer
  std::vector<int64_t> taken_;
};

}  // namespace

std::unique_ptr<Communicator> connect_cards(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
                                            const std::string& uuid) {
  return std::make_unique<StoreCommunicator>(store, rank, size, uuid);
}

}  // namespace gloam::mock
