// What torch needs to know of the mock device: its guard, streams, events and hooks. All work is done at once.
#pragma once

#include <c10/core/Device.h>

#include <string_view>

#include "kernels/cuda/problem.h"

namespace gloam::mock {

inline constexpr int kDeviceCount = 8;

void open_runtime(int index);
c10::Device opened_device();
kernels::cuda::Card opened_card();

// Throws unless `device` is the opened one. Without an index it means the thread's current one, which starts as 0.
void check_is_opened(c10::Device device);

// Notes that here the host would wait for a card.
void note_wait(std::string_view cause);
int64_t wait_count();

}  // namespace gloam::mock
