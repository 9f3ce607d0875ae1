#include "run/checksums.h"

#include "base/checksum.h"

namespace gloam {
namespace {

constexpr const char* kRecord = "trainer/checksums.json";

Json checksums_of(const fs::path& folder, const std::vector<std::string>& names, BlockHash hash, World& world) {
  std::vector<uint64_t> own;
  own.reserve(names.size());
  for (const std::string& name : names) {
    // Small files have one block, so the ranks take turns at the first.
    own.push_back(file_checksum(folder / name, (world.rank() + std::ssize(own)) % world.size(), world.size(), hash));
  }
  world.meet();
  std::vector<uint64_t> sums(names.size());
  for (const std::string& report : world.all().all_gather(to_line(own))) {
    const std::vector<uint64_t> parts = Json::parse(report);
    std::ranges::transform(sums, parts, sums.begin(), std::plus());
  }
  Json checksums = Json::object();
  for (size_t index = 0; index < names.size(); ++index) checksums[names[index]] = concat(std::hex, sums[index]);
  return checksums;
}

// What a resumed run reads. A user may mend the rest, such as a tokenizer's files.
std::vector<std::string> files_of_state(const fs::path& folder) {
  std::vector<std::string> names;
  for (const fs::path& file : fs::recursive_directory_iterator(folder)) {
    if (file.extension() == ".safetensors" || file.filename() == "state.json") {
      names.push_back(file.lexically_relative(folder));
    }
  }
  std::ranges::sort(names);
  return names;
}

}  // namespace

void record_checksums(const fs::path& folder, World& world) {
  world.meet();
  const Json files =
      checksums_of(folder, world.from_leader([&] { return files_of_state(folder); }), BlockHash::kXxh3, world);
  world.together([&] {
    if (world.leads()) write_json(folder / kRecord, {{"xxh3", files}});
  });
}

void verify_checksums(const fs::path& folder, World& world) {
  require(fs::exists(folder / kRecord), (folder / kRecord).string(), " is missing.");
  const Json record = read_json(folder / kRecord);
  const BlockHash hash = record.contains("xxh3") ? BlockHash::kXxh3 : BlockHash::kSplitMix;
  const Json recorded = record.value("xxh3", record);
  for (const std::string& name : files_of_state(folder)) {
    require(recorded.contains(name), (folder / kRecord).string(), " has no checksum for ", name, ".");
  }
  std::vector<std::string> names;
  for (const auto& item : recorded.items()) {
    require(fs::is_regular_file(folder / item.key()), (folder / item.key()).string(), " is missing.");
    names.push_back(item.key());
  }
  const Json found = checksums_of(folder, names, hash, world);
  for (const std::string& name : names) {
    require(found[name] == recorded[name], (folder / name).string(), " has changed since it was saved.");
  }
}

}  // namespace gloam
