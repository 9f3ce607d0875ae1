#include "cli/caller.h"

#include <sys/prctl.h>
#include <unistd.h>

#include <csignal>

#include "base/machine.h"

namespace gloam::cli {

std::optional<LineSocket> find_caller() {
  return environment("GLOAM_CALLER") ? std::optional(LineSocket(STDIN_FILENO)) : std::nullopt;
}

// The ranks of --nproc already end with the process that started them.
void end_with_caller() {
  const std::optional<std::string> caller = environment("GLOAM_CALLER");
  if (!caller || environment("GLOAM_LAUNCHER")) return;
  prctl(PR_SET_PDEATHSIG, SIGTERM);
  if (*caller != std::to_string(getppid())) (void)std::raise(SIGTERM);
}

}  // namespace gloam::cli
