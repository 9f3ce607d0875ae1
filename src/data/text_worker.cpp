#include "data/text_worker.h"

#include <set>

#include "base/error.h"
#include "base/log.h"
#include "base/machine.h"
#include "base/random.h"

namespace gloam {
namespace {

std::string python() { return environment("GLOAM_PYTHON").value_or(GLOAM_PYTHON); }

// The folder that holds the worker's package. An installed program has it in its own folder, by a relative path.
fs::path python_path() { return own_folder() / GLOAM_PYTHON_PATH; }

}  // namespace

std::pair<std::vector<std::string>, Environment> python_module(const std::string& name,
                                                               std::vector<std::string> arguments) {
  const std::string inherited = environment("PYTHONPATH").value_or("");
  // With -P the current folder, which may be a checkpoint, is not searched for modules.
  arguments.insert(arguments.begin(), {python(), "-P", "-m", name});
  return {arguments, {{"PYTHONPATH", concat(python_path().string(), inherited.empty() ? "" : ":", inherited)}}};
}

Json TextWorker::request(const Json& request, const Listener& listener) {
  if (!process_) {
    const auto [command, additions] = python_module("gloam_worker");
    process_ = std::make_unique<LineProcess>(command, additions);
  }
  process_->write_line(to_line(request));
  while (const auto line = process_->read_line()) {
    const Json reply = parse_object(*line, "the text worker's reply");
    if (reply.contains("result")) return reply["result"];
    if (reply.contains("error")) fail(reply["error"].get<std::string>());
    if (listener) {
      listener(reply);
    } else {
      log::info(reply.at("note").get<std::string>());
    }
  }
  fail("the text worker (", python(), ") ", process_->wait(),
       ". Set GLOAM_PYTHON to a Python 3.11 or later that has the packages that gloam needs, such as transformers.");
}

std::vector<std::string> TextWorker::decode(const fs::path& model, const std::vector<std::vector<int64_t>>& sequences) {
  return request({{"op", "decode"}, {"model", model.string()}, {"ids", sequences}}).at("texts");
}

uint64_t TextWorker::fingerprint() {
  std::set<fs::path> modules;
  for (const fs::path& entry : fs::recursive_directory_iterator(python_path() / "gloam_worker")) {
    if (entry.extension() == ".py") modules.insert(entry);
  }
  uint64_t hash = 0;
  for (const fs::path& module : modules) hash = derive(hash, read_file(module));
  return hash;
}

}  // namespace gloam
