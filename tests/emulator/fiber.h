// Threads of control that take turns on one thread of the host.
#pragma once

#include <cstddef>

namespace gloam::emulator {

class Fiber {
 public:
  // Until `restart`, it stands for whoever first calls `switch_to` on it.
  Fiber() = default;
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;
  ~Fiber();

  // Makes the next switch to this fiber call `body`, which must not return. What ran before is not unwound.
  void restart(void (*body)());

  // Call it on the running fiber. It returns when another switches back.
  void switch_to(Fiber& next);

 private:
  void land(void* previous_context, void* previous);

  void* context_ = nullptr;
  void (*body_)() = nullptr;
  bool is_new_ = false;
  char* mapping_ = nullptr;
  const void* stack_ = nullptr;
  size_t stack_bytes_ = 0;
  void* fake_stack_ = nullptr;  // AddressSanitizer's
};

}  // namespace gloam::emulator
