// How a rank learns who it is, and how `--nproc` starts the ranks of one machine.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace gloam {

// Where the ranks meet: a c10d store at master:port.
struct Launch {
  std::string launcher;
  int rank;
  int size;
  std::string master;
  uint16_t port;
  bool rank_hosts_store;  // rank 0 does, unless the launcher has its own
};

// Reads the environment of torchrun, srun, mpirun or `supervise`. Nothing, if none of them started this process.
std::optional<Launch> detect_launch();

// Without these in its environment, a process is no rank.
std::vector<std::string> launch_variables();

// Runs this program `count` times as ranks, and returns the run's exit status. The first rank to fail ends the others.
int supervise(int count, const std::vector<std::string>& arguments);

}  // namespace gloam
