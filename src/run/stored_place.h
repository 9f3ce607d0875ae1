// A checkpoint's place in the data: an object in trainer/state.json, and for each file that it lists a tensor in
// trainer/seen.safetensors. That is named by the file's fingerprint, and has int64 rows of a span's ends and its times.
#pragma once

#include "data/place.h"
#include "parallel/world.h"

namespace gloam {

// Writes the tensors, and returns the object. All ranks call it together.
Json write_place(const fs::path& checkpoint, const DataPlace& place, World& world);

DataPlace read_place(const fs::path& checkpoint);

}  // namespace gloam
