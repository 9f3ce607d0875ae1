#include <string>
#include <vector>

#include "cli/commands.h"

int main(int argc, char** argv) { return gloam::cli::run({argv + 1, argv + argc}); }
