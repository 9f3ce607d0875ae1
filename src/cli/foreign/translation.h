#pragma once

#include "cli/foreign/job_file.h"

namespace gloam::cli::foreign {

struct Translation {
  Json recipe = Json::object();      // by option of `gloam train`
  std::vector<std::string> notes{};  // sentences on all that the recipe does not carry over
};

// What the job leaves out takes its own trainer's default. An objective or a tuner that gloam lacks is an error.
Translation translate(Job job, int64_t devices);

}  // namespace gloam::cli::foreign
