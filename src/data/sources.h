// From what --dataset names to its files.
#pragma once

#include "data/text_worker.h"

namespace gloam {

// Decides the split of a folder or a hub id, where the source names none.
enum class DataUse : uint8_t {
  kTraining,    // train
  kMeasuring,   // train, or else validation or test
  kValidation,  // validation, or else test or train
  kHeldOut,     // validation, or else test: its train split is being trained on
};

// The use of a set to evaluate on, in a run on the sources `trained_on`.
DataUse use_as_eval_set(const fs::path& source, const std::vector<fs::path>& trained_on);

// What has one token store: a file of rows, a Megatron corpus, or all the files of a folder or glob of documents.
struct DataFile {
  fs::path path;
  std::vector<std::string> documents{};
};

// A file, a glob's matches, or a split of a folder or a hub id, in the order of their names. Tells the user which were
// read and which left out. To find none is an error, and so are files that do not belong together.
std::vector<DataFile> find_data_files(const fs::path& source, TextWorker& worker, DataUse use);

}  // namespace gloam
