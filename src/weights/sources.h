// From --model and --adapter to folders on this machine.
#pragma once

#include "data/text_worker.h"
#include "formats/text_files.h"
#include "parallel/world.h"

namespace gloam {

// Each is a folder or a hub id.
struct Sources {
  std::string model;
  std::optional<std::string> adapter;
};

struct Folders {
  fs::path model;
  std::optional<fs::path> adapter;
  std::string model_name;  // as an adapter's config records it
  // If the weights of later layers have not been fetched: how many layers have.
  std::optional<int64_t> fetched_layers = std::nullopt;
  // For the text worker: a config.json and the text files, with the adapter's in place of the model's.
  fs::path text{};
};

// Those of the model, under those of the adapter.
TextFiles read_text_files(const Folders& folders);

// A hub id is resolved by rank 0, and that revision is fetched once on each machine. A folder starts no worker. With
// `first_layers`, the shards that hold only later layers stay on the hub.
Folders find_folders(const Sources& sources, bool with_weights, TextWorker& worker, World& world,
                     std::optional<int64_t> first_layers = std::nullopt);

// For commands that need no weights, and so also take a config file of any name. The folder is the one that it is in.
std::pair<Config, fs::path> find_config(const std::string& name, TextWorker& worker, World& world);

fs::path find_adapter(const std::string& name, bool with_weights, TextWorker& worker, World& world);

}  // namespace gloam
