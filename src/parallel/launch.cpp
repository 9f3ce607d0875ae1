#include "parallel/launch.h"

#include <sys/wait.h>

#include <array>
#include <charconv>
#include <csignal>
#include <map>
#include <thread>

#include "base/error.h"
#include "base/files.h"
#include "base/log.h"
#include "base/machine.h"
#include "base/process.h"
#include "base/stop_signals.h"
#include "parallel/loopback.h"

namespace gloam {
namespace {

constexpr int kSignalStatusBase = 128;  // as shells report a death by a signal
constexpr std::chrono::milliseconds kWatchInterval{10};

struct Launcher {
  const char* name;
  const char* rank;
  const char* size;
  const char* ranks_here;
};

// In order of precedence, since one launcher often runs inside another. A Slurm batch script is not a job step, and
// has no SLURM_STEP_NUM_TASKS.
constexpr std::array<Launcher, 4> kLaunchers = {{
    {"torchrun", "RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"},
    {"mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"},
    {"mpirun", "PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"},
    {"srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE"},
}};

// With its PMI2 plugin, srun sets the rank and size of MPICH's mpirun too, but only its own variables name the
// machines.
bool repeats_srun(const Launcher& launcher) {
  const Launcher& srun = kLaunchers.back();
  return std::string_view(launcher.name) == "mpirun" && environment(launcher.rank) == environment(srun.rank) &&
         environment(launcher.size) == environment(srun.size);
}

int number_from(const char* variable, int least, int most) {
  const std::string text = environment(variable).value_or("");
  int value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  require(error == std::errc() && end == text.data() + text.size() && least <= value && value <= most, variable,
          " is \"", text, "\", but must be a whole number from ", least, " to ", most, ".");
  return value;
}

// "gpu[03-05,09],cpu1" starts with gpu03.
std::string first_host(const std::string& list) {
  std::string host;
  for (size_t at = 0; at < list.size() && list[at] != ','; ++at) {
    if (list[at] == '[') {
      host += list.substr(at + 1, list.find_first_of(",-]", at) - at - 1);
      at = std::min(list.find(']', at), list.size());
    } else {
      host += list[at];
    }
  }
  return host;
}

// A launcher's own store is wherever the launcher says.
std::string master_of(const Launcher& launcher, bool rank_hosts_store) {
  const auto address = environment("MASTER_ADDR");
  if (address && !rank_hosts_store) return *address;
  if (environment(launcher.ranks_here) == environment(launcher.size)) return kLoopback;
  if (address) return names_loopback(*address) ? kLoopback : *address;
  const auto hosts = environment("SLURM_STEP_NODELIST");
  if (hosts && std::string_view(launcher.name) == "srun") return first_host(*hosts);
  fail("the ranks cannot find each other. Set MASTER_ADDR to the machine of rank 0, for every rank.");
}

uint16_t master_port() {
  if (environment("MASTER_PORT")) return number_from("MASTER_PORT", 1, UINT16_MAX);
  // Slurm jobs may share a machine, so each gets a port of its own, below those that the kernel hands out.
  if (environment("SLURM_JOB_ID")) return 20000 + number_from("SLURM_JOB_ID", 0, INT32_MAX) % 10000;
  return c10d::TCPStoreOptions::kDefaultPort;
}

// The status that the run ends with, if a rank ends so. A rank that exits has given its own reason.
int judge_end(int rank, int status, int passed_on) {
  if (WIFEXITED(status)) return WEXITSTATUS(status);
  if (WTERMSIG(status) == passed_on) return kSignalStatusBase + passed_on;
  log::error(concat("rank ", rank, " ", describe_exit(status),
                    WTERMSIG(status) == SIGKILL ? ". If nobody killed it, the machine ran out of memory." : "."));
  return 1;
}

// Passes the stop signals on, and ends all ranks once one has failed. Returns the run's status.
int watch(std::map<pid_t, int> ranks) {
  int result = 0;
  int passed_on = 0;
  const auto signal_all = [&](int number) {
    for (const auto& [process, rank] : ranks) kill(process, number);
  };
  while (!ranks.empty()) {
    int status = 0;
    const auto ended = ranks.extract(waitpid(-1, &status, WNOHANG));
    if (const int number = take_stop_signal(); number != 0) {
      signal_all(passed_on = number);
      catch_next_interrupt();  // whether a second Ctrl-C ends the run is for the ranks to say
    }
    if (ended.empty()) std::this_thread::sleep_for(kWatchInterval);
    if (ended.empty() || status == 0 || (result != 0 && result != kStoppedStatus)) continue;
    result = judge_end(ended.mapped(), status, passed_on);
    if (result != kStoppedStatus) signal_all(SIGKILL);
  }
  return result;
}

}  // namespace

std::vector<std::string> launch_variables() {
  std::vector<std::string> names{"GLOAM_LAUNCHER", "TORCHELASTIC_USE_AGENT_STORE", "MASTER_ADDR", "MASTER_PORT"};
  for (const Launcher& launcher : kLaunchers) names.insert(names.end(), {launcher.rank, launcher.size});
  return names;
}

std::optional<Launch> detect_launch() {
  for (const Launcher& launcher : kLaunchers) {
    if (!environment(launcher.rank) || !environment(launcher.size) || repeats_srun(launcher)) continue;
    const int size = number_from(launcher.size, 1, INT32_MAX);
    if (size == 1) return std::nullopt;
    const bool rank_hosts_store = environment("TORCHELASTIC_USE_AGENT_STORE") != "True";
    return Launch{.launcher = environment("GLOAM_LAUNCHER").value_or(launcher.name),
                  .rank = number_from(launcher.rank, 0, size - 1),
                  .size = size,
                  .master = master_of(launcher, rank_hosts_store),
                  .port = master_port(),
                  .rank_hosts_store = rank_hosts_store};
  }
  return std::nullopt;
}

int supervise(int count, const std::vector<std::string>& arguments) {
  survive_broken_pipes();
  const auto store = host_loopback_store(/*port=*/0);
  std::vector<std::string> command{fs::read_symlink("/proc/self/exe")};
  command.insert(command.end(), arguments.begin(), arguments.end());
  std::map<pid_t, int> ranks;
  for (int rank = 0; rank < count; ++rank) {
    const Environment as_torchrun_would{{"GLOAM_LAUNCHER", "--nproc"},
                                        {"RANK", std::to_string(rank)},
                                        {"WORLD_SIZE", std::to_string(count)},
                                        {"MASTER_ADDR", kLoopback},
                                        {"MASTER_PORT", std::to_string(store->getPort())},
                                        {"TORCHELASTIC_USE_AGENT_STORE", "True"}};
    ranks.emplace(spawn(command, as_torchrun_would), rank);
  }
  catch_stop_signals();
  return watch(std::move(ranks));
}

}  // namespace gloam
