// The --output-dir of `export` and `init`. Files that are no part of a checkpoint are left alone.
#pragma once

#include "weights/checkpoint_writer.h"

namespace gloam {

class ExportFolder {
 public:
  // Claims the folder until this is gone. `source` is what the command reads.
  ExportFolder(fs::path folder, bool overwrite, const fs::path& source);

  // An earlier checkpoint stays whole until the new one is on disk.
  void write(CheckpointWriter& writer, const TextFiles& text, int64_t most_shard_bytes) const;

 private:
  fs::path folder_;
  FolderLock lock_;
};

}  // namespace gloam
