// The memory of the mock device, and the host's pinned memory.
#pragma once

#include <c10/core/Allocator.h>

#include <span>
#include <vector>

namespace gloam::mock {

// New memory is poisoned.
c10::Allocator& device_allocator();
c10::Allocator& pinned_allocator();
bool is_pinned(const void* address);

// Makes memory that a CPU kernel has allocated the device's.
c10::DataPtr adopt(c10::DataPtr host, size_t bytes);

int64_t capacity_bytes();
int64_t held_bytes();
int64_t most_held_bytes();
std::vector<std::span<char>> device_allocations();

}  // namespace gloam::mock
