#include "cli/commands.h"
namespace gloam::cli {
void run_verify(const Options&, World&) {}
}  // namespace gloam::cli
