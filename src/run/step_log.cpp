#include "run/step_log.h"

#include <fcntl.h>

#include <fstream>

#include "base/error.h"

namespace gloam {

int64_t read_steps(const fs::path& path, int64_t last, const StepLog::Reader& reader) {
  std::ifstream logged(path);
  int64_t bytes = 0;
  for (std::string text; last > 0 && std::getline(logged, text) && !logged.eof(); bytes += std::ssize(text) + 1) {
    const Json line = Json::parse(text, nullptr, /*allow_exceptions=*/false);
    if (!line.is_object() || line.value("step", last) > last) break;
    if (reader) reader(line);
  }
  require_system(logged.is_open() && !logged.bad(), "cannot read ", path.string());
  return bytes;
}

StepLog::StepLog(const fs::path& path, int64_t start, const Reader& on_kept) : file_(path, O_WRONLY | O_CREAT) {
  file_.resize(read_steps(path, start, on_kept));
}

}  // namespace gloam
