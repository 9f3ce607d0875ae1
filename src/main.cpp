#include <cstdlib>

#include "cli/commands.h"

int main(int argc, char** argv) {
  const int status = gloam::cli::run({argv + 1, argv + argc});
  // A command has closed its files and flushed its output. LibTorch would now unregister its operators one by one,
  // which takes nearly as long as its start.
  std::quick_exit(status);
}
