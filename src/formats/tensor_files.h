// A set of tensors in a folder: STEM.safetensors, or shards listed in STEM.safetensors.index.json.
#pragma once

#include <set>
#include <unordered_map>

#include "formats/safetensors.h"
#include "tensor/box.h"

namespace gloam {

// Picks tensors by their names. An empty one picks all.
using TensorFilter = std::function<bool(const std::string& name)>;

// Checks that the index and its shards agree, and reads no data. A shard with no wanted tensor need not be there.
MappedTensors read_tensor_files(const fs::path& folder, const std::string& stem, const TensorFilter& wanted = nullptr);

// The files that the index places the wanted tensors in. None if there is no index.
std::set<std::string> list_shards(const fs::path& folder, const std::string& stem, const TensorFilter& wanted);

bool has_tensor_files(const fs::path& folder, const std::string& stem);

// Lays the files out before any data exists. Every rank makes the same plan, and then writes its own boxes in place.
class TensorFileWriter {
 public:
  TensorFileWriter(fs::path folder, std::string stem, const std::vector<TensorInfo>& tensors, int64_t most_shard_bytes);

  // One rank creates the files, before any writes to them.
  void create() const;

  // `values` has the box's shape, and is converted to the planned type.
  void write(const std::string& name, const Box& box, const Tensor& values);

  // Returns once what this rank wrote is on disk.
  void finish();

 private:
  struct Shard {
    std::string file_name;
    std::vector<TensorInfo> tensors;
    int64_t data_bytes = 0;
  };
  struct Location {
    TensorInfo info;
    size_t shard;
    int64_t offset;
  };

  fs::path folder_;
  std::string stem_;
  std::vector<Shard> shards_;
  std::unordered_map<std::string, Location> locations_;
  std::unique_ptr<File> open_file_;
  size_t open_shard_ = 0;
};

}  // namespace gloam
