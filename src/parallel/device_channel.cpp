#include "parallel/device_channel.h"

#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "parallel/backlog.h"

namespace gloam {
namespace {

using Runtime = c10::impl::VirtualGuardImpl;

// Tensors in use on another stream than their own. Once their own has waited for that, they can be freed as any other.
// Only without a wait is the allocator told, which then holds their memory back for as long as the host runs ahead.
class Loan {
 public:
  Loan(Tensors tensors, c10::Stream borrower) : tensors_(std::move(tensors)), borrower_(borrower) {}
  Loan(const Loan&) = delete;
  Loan& operator=(const Loan&) = delete;
  ~Loan() {
    for (const Tensor& tensor : tensors_) tensor.record_stream(borrower_);
  }

  void end_after(const c10::Event& event) {
    event.block(Runtime(borrower_.device_type()).getStream(borrower_.device()));
    tensors_.clear();
  }

 private:
  Tensors tensors_;
  c10::Stream borrower_;
};

}  // namespace

Pending DeviceChannel::start(Tensors buffers, const Queue& queue) {
  const Runtime runtime(device_.type());
  if (!stream_) stream_ = runtime.getStreamFromGlobalPool(device_, /*isHighPriority=*/true);
  const c10::Stream stream = *stream_;
  c10::Event ready(device_.type());
  ready.record(runtime.getStream(device_));
  ready.block(stream);

  const auto loan = std::make_shared<Loan>(std::move(buffers), stream);
  const auto ended = std::make_shared<c10::Event>(device_.type());
  backlog().add([&] {
    if (!communicator_) communicator_ = connect_();
    queue(*communicator_, stream);
    ended->record(stream);
    return [ended, communicator = communicator_, device = device_] {
      Runtime(device.type()).setDevice(device);  // or the asking thread would open device 0
      communicator->check();
      return ended->query();
    };
  });
  return Pending([loan, ended] { loan->end_after(*ended); });
}

}  // namespace gloam
