// What --logprobs names: a JSON line for each sample. It appears only when it is whole.
#pragma once

#include <fstream>

#include "base/files.h"
#include "data/batch.h"

namespace gloam {

class LogprobsFile {
 public:
  // It replaces only a file that is empty or holds such lines. That goes by the content, so no link or other name can
  // make it replace a model, a dataset or anything else. A pipe or a terminal is written directly.
  explicit LogprobsFile(fs::path path);
  LogprobsFile(const LogprobsFile&) = delete;
  LogprobsFile& operator=(const LogprobsFile&) = delete;
  ~LogprobsFile();

  // logprobs: [tokens of the batch], of each token's successor
  void add(const Batch& batch, const Tensor& logprobs);
  void finish();

 private:
  fs::path path_;
  std::optional<fs::path> draft_;
  std::ofstream stream_;
};

}  // namespace gloam
