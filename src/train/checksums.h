// The checksums of a checkpoint's files. The ranks share the reading, so all of them call these.
#pragma once

#include "parallel/world.h"

namespace gloam {

// Once every rank has written its part of the folder.
void record_checksums(const fs::path& folder, World& world);

// Fails, naming a file that is missing or has changed. Checkpoints from before there were checksums pass.
void verify_checksums(const fs::path& folder, World& world);

}  // namespace gloam
