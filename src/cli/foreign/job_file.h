// Another trainer's job, from its recipe or from a shell script with its command line.
#pragma once

#include "base/json.h"

namespace gloam::cli::foreign {

enum class Trainer : uint8_t { kSwift, kLlamaFactory, kAxolotl, kTrl };

struct Job {
  Trainer trainer;
  std::string command{};             // such as sft or rlhf, if the file says
  Json options = Json::object();     // by name, with underscores. All scalars are texts.
  std::optional<int64_t> devices{};  // if the file says
};

// A file that ends in .yaml, .yml or .json is a recipe. Of any other, the first command that trains counts.
Job read_job(const fs::path& file);

}  // namespace gloam::cli::foreign
