#include "emulator/fiber.h"

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#include <boost/context/detail/fcontext.hpp>
#include <new>
#include <utility>

// Null unless the process runs under AddressSanitizer, which must be told of every change of stack.
#pragma weak __sanitizer_start_switch_fiber
#pragma weak __sanitizer_finish_switch_fiber
#pragma weak __asan_unpoison_memory_region

namespace gloam::emulator {
namespace {

namespace context = boost::context::detail;

constexpr size_t kGuardBytes = size_t{64} << 10U;
constexpr size_t kMappedBytes = size_t{320} << 10U;

Fiber* arriving = nullptr;

bool sanitized() { return __sanitizer_start_switch_fiber != nullptr; }

// Stacks that end at the same offset of a page would compete for the same lines of the cache.
size_t next_stagger() {
  static size_t stacks = 0;
  return stacks++ % 61 * 448;
}

}  // namespace

Fiber::~Fiber() {
  if (mapping_ == nullptr) return;
  if (sanitized()) __asan_unpoison_memory_region(stack_, stack_bytes_);
  munmap(mapping_, kMappedBytes);
}

void Fiber::restart(void (*body)()) {
  if (mapping_ == nullptr) {
    void* mapping = mmap(nullptr, kMappedBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED) throw std::bad_alloc();
    mapping_ = static_cast<char*>(mapping);
    mprotect(mapping_, kGuardBytes, PROT_NONE);
    stack_ = mapping_ + kGuardBytes;
    stack_bytes_ = kMappedBytes - kGuardBytes - next_stagger();
  }
  char* top = mapping_ + kGuardBytes + stack_bytes_;
  if (sanitized() && context_ != nullptr) __asan_unpoison_memory_region(context_, top - static_cast<char*>(context_));
  body_ = body;
  is_new_ = true;
  context_ = context::make_fcontext(top, stack_bytes_, [](context::transfer_t from) {
    arriving->land(from.fctx, from.data);
    arriving->body_();
  });
}

void Fiber::switch_to(Fiber& next) {
  if (sanitized()) __sanitizer_start_switch_fiber(&fake_stack_, next.stack_, next.stack_bytes_);
  arriving = &next;
  // A plain jump never returns from its call, after which the processor would mispredict every return.
  const context::transfer_t from =
      std::exchange(next.is_new_, false)
          ? context::jump_fcontext(next.context_, this)
          : context::ontop_fcontext(next.context_, this, [](context::transfer_t transfer) { return transfer; });
  land(from.fctx, from.data);
}

void Fiber::land(void* previous_context, void* previous) {
  Fiber& left = *static_cast<Fiber*>(previous);
  left.context_ = previous_context;
  if (sanitized()) __sanitizer_finish_switch_fiber(fake_stack_, &left.stack_, &left.stack_bytes_);
}

}  // namespace gloam::emulator
