// What the libFuzzer targets share. Each gives every input to every one of its readers.
#pragma once

#include <functional>

#include "base/files.h"

namespace gloam::fuzz {

// Each target defines this.
void read_everywhere(std::string_view input);

// Writes a file below a temporary folder of this process's own.
fs::path put(const fs::path& name, std::string_view content);

// A reader may refuse its input with a message of gloam's. Any other exception is a finding.
void may_refuse(const std::function<void()>& read);

}  // namespace gloam::fuzz
