#include "tasks/export_folder.h"

#include <ranges>

#include "run/run_files.h"

namespace gloam {
namespace {

fs::path if_suitable(fs::path folder, const fs::path& source) {
  const std::string option = "--output-dir " + folder.string();
  require(!fs::exists(folder) || fs::is_directory(folder), option, " is a file, but must be a folder.");
  require(!fs::exists(folder) || !fs::equivalent(folder, source), option,
          " is the folder that this command reads. Choose another.");
  require(!fs::exists(folder / kAdapterConfigFile), option,
          " holds an adapter, which transformers would apply to a model beside it. Choose another.");
  require(!has_run_file(folder) && !fs::exists(folder / "trainer/state.json"), option,
          " belongs to a training run. Choose another.");
  return folder;
}

}  // namespace

ExportFolder::ExportFolder(fs::path folder, bool overwrite, const fs::path& source)
    : folder_(std::move(folder)), lock_(if_suitable(folder_, source)) {
  const std::vector<fs::path> files = checkpoint_files(folder_);
  // An export's weights are the first of its files to come and the last to go.
  if (std::ranges::none_of(files, [](const fs::path& file) { return file.extension() == ".safetensors"; })) {
    refuse_strangers(files);
  }
  require(overwrite || files.empty(), folder_.string(),
          " already holds a checkpoint. Use --overwrite to replace it, or another --output-dir.");
}

void ExportFolder::write(CheckpointWriter& writer, const TextFiles& text, int64_t most_shard_bytes) const {
  const fs::path target = folder_ / "checkpoint";
  begin_staging(target);
  const fs::path staged = staging_path(target);
  try {
    writer.write(staged, text, most_shard_bytes);
    require_unchanged_mappings();
  } catch (...) {
    fs::remove_all(staged);
    throw;
  }
  for (const fs::path& file : checkpoint_files(folder_)) fs::remove(folder_ / file);
  for (const std::vector<fs::path> files = checkpoint_files(staged);
       const fs::path& file : files | std::views::reverse) {
    fs::create_directories((folder_ / file).parent_path());
    fs::rename(staged / file, folder_ / file);
  }
  fs::remove_all(staged);
}

}  // namespace gloam
