// The Python process that speaks for transformers and the hub: python/gloam_worker. It starts at the first request.
#pragma once

#include <functional>
#include <memory>

#include "base/json.h"
#include "base/process.h"

namespace gloam {

// The command and the environment that run one of the worker's modules.
std::pair<std::vector<std::string>, Environment> python_module(const std::string& name,
                                                               std::vector<std::string> arguments = {});

class TextWorker {
 public:
  // Gets each line of a reply that holds a "row" or a "note".
  using Listener = std::function<void(const Json& line)>;

  // Returns the result, or throws the worker's error. Without a listener, notes go to the user.
  Json request(const Json& request, const Listener& listener = nullptr);

  std::vector<std::string> decode(const fs::path& model, const std::vector<std::vector<int64_t>>& sequences);

  // Changes with the worker's code.
  static uint64_t fingerprint();

 private:
  std::unique_ptr<LineProcess> process_;
};

}  // namespace gloam
