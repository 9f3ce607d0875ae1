// From what --dataset names to its files.
#pragma once

#include "data/text_worker.h"

namespace gloam {

// A file, the data files in and below a folder, or a glob's matches, in the order of their names. None for a hub id.
std::vector<fs::path> local_data_files(const fs::path& source);

// The same, but a hub id is fetched, and to find no file is an error. Tells the user what a folder holds besides.
std::vector<fs::path> find_data_files(const fs::path& source, TextWorker& worker);

}  // namespace gloam
