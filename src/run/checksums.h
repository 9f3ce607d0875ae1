// The checksums of a checkpoint's files. The ranks share the reading, so all of them call these.
#pragma once

#include "parallel/world.h"

namespace gloam {

// Once every rank has written its part of the folder.
void record_checksums(const fs::path& folder, World& world);

// Fails, naming a file that is missing, has changed or has no checksum.
void verify_checksums(const fs::path& folder, World& world);

}  // namespace gloam
