#include "run/step_log.h"

#include <fcntl.h>

#include <fstream>

#include "base/error.h"

namespace gloam {

StepLog::StepLog(const fs::path& path, int64_t start, const Reader& on_kept) : file_(path, O_WRONLY | O_CREAT) {
  std::ifstream logged(path);
  int64_t kept = 0;
  for (std::string text; start > 0 && std::getline(logged, text) && !logged.eof(); kept += std::ssize(text) + 1) {
    const Json line = Json::parse(text, nullptr, /*allow_exceptions=*/false);
    if (!line.is_object() || line.value("step", start) > start) break;
    if (on_kept) on_kept(line);
  }
  require_system(logged.is_open() && !logged.bad(), "cannot read ", path.string());
  file_.resize(kept);
}

}  // namespace gloam
