// What this process has: memory, processors and environment.
#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

namespace gloam {

// Memory that can be taken without swapping, within the control group's limit.
int64_t available_memory_bytes();

// All of the machine's memory, or the control group's limit if that is less.
int64_t total_memory_bytes();

// The largest resident size so far, mapped files included.
int64_t peak_memory_bytes();

// How long the threads that are alive have been ready to run without a core, all together. It is 0 on a system that
// keeps no such count.
std::chrono::nanoseconds time_waiting_for_cores();

// The value of an environment variable that is set and not empty.
std::optional<std::string> environment(const char* name);

std::string host_name();

// The folder of the program or the shared library that this code is part of. gloam's other files lie there too.
std::filesystem::path own_folder();

// A folder under GLOAM_CACHE, which may not exist yet.
std::filesystem::path cache_folder(const char* name);

}  // namespace gloam
