// Runs a gloam command for each line of stdin, all in one process, since LibTorch takes most of a minute to load under
// valgrind. Spaces part the words. It ends with the status of the first command that fails.
#include <iostream>
#include <iterator>

#include "cli/commands.h"

int main() {
  for (std::string line; std::getline(std::cin, line);) {
    std::cerr << "$ gloam " << line << '\n';
    std::istringstream words(line);
    if (const int status = gloam::cli::run({std::istream_iterator<std::string>(words), {}}); status != 0) return status;
  }
}
