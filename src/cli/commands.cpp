#include "cli/commands.h"

#include <ATen/Parallel.h>
#include <sched.h>
#include <unistd.h>

#include <iostream>
#include <thread>

#include "base/log.h"
#include "base/machine.h"
#include "base/printable.h"
#include "base/stop_signals.h"
#include "base/version.h"
#include "cli/caller.h"
#include "cli/continued_options.h"
#include "cli/foreign/vocabulary.h"
#include "cli/help.h"
#include "cli/settings.h"
#include "device/gpu.h"
#include "parallel/numa.h"

namespace gloam::cli {
namespace {

constexpr int kFailure = 1;
constexpr int kWrongUsage = 2;

void write_out(std::string_view bytes) {
  require_system((std::cout << bytes).flush().good(), "cannot write to stdout");
}

bool asks_for_help(const std::string& word) { return word == "--help" || word == "-h"; }

const Command& find_command(const std::string& name) {
  const auto* command = std::ranges::find(kCommands, name, &Command::name);
  std::vector<std::string> names;
  names.reserve(kCommands.size());
  for (const Command& known : kCommands) names.emplace_back(known.name);
  const std::optional<std::string_view> advice = foreign::instead_of_command(name);
  require<UsageError>(command != kCommands.end(), name, " is not a command.",
                      advice ? concat(" ", *advice) : suggestion(name, names), " See `gloam --help`.");
  return *command;
}

// ATen's default is the machine's physical cores, or OMP_NUM_THREADS.
int64_t default_threads(const World& world) {
  const int64_t cores = at::get_num_threads();
  if (environment("OMP_NUM_THREADS")) return cores;
  cpu_set_t allowed{};
  const int64_t bound_to = sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : cores;
  return std::clamp<int64_t>(cores / world.ranks_on_machine(), 1, bound_to);
}

// A few more threads than cores only cost time. Thousands take turns at every barrier, and the run seems to hang.
void require_cores_for(int64_t threads, int64_t ranks) {
  constexpr int64_t kMostThreadsOfACore = 16;
  const int64_t cores = std::max(std::thread::hardware_concurrency(), 1U);
  require<UsageError>(threads * ranks <= kMostThreadsOfACore * cores,
                      threads > 1 ? concat("--threads ", threads, ranks > 1 ? " with " : "") : "",
                      ranks > 1 ? concat("--nproc ", ranks) : "", " is far too many for this machine's ",
                      counted(cores, "core"), ". Use at most one thread and one rank for each core.");
}

bool wants_gpu(const Options& options) {
  const std::string device = options.find<std::string>("device").value_or("cpu");
  return device == "cuda" || (device == "auto" && machine_has_gpu());
}

// Machines may differ in their cores, and in where they keep their inputs, whose content is compared instead.
Json shared_options(const Command& command, const Options& options) {
  Json facts = options.all();
  for (const char* local : {"--threads", "--model", "--adapter", "--dataset", "--eval-dataset", "--chat-template",
                            "--teacher", "--data-processes"}) {
    facts.erase(local);
  }
  facts["the use of a GPU"] = wants_gpu(options);
  facts["the command"] = command.name;
  facts["gloam's version"] = kVersion;
  return facts;
}

int dispatch(const std::vector<std::string>& arguments, std::unique_ptr<World>& world) {
  if (arguments.empty()) {
    std::cerr << overview();
    return kWrongUsage;
  }
  if (arguments[0] == "--version") {
    print(concat("gloam ", kVersion, " (torch ", kTorchVersion, ")\n"));
    return 0;
  }
  if (asks_for_help(arguments[0]) || arguments[0] == "help") {
    print(arguments.size() > 1 ? help_for(find_command(arguments[1])) : overview());
    return 0;
  }
  const Command& command = find_command(arguments[0]);
  if (asks_for_help(arguments.size() > 1 ? arguments[1] : "") || std::ranges::count(arguments, "--help") > 0) {
    print(help_for(command));
    return 0;
  }
  const Options options = with_rest_of_phase({command.name, command.id, {arguments.begin() + 1, arguments.end()}});
  const bool computes = command.id != kPlan;  // whose options describe a run that it does not start
  const std::optional<int> processes = computes ? options.find<int>("nproc") : std::nullopt;
  const std::optional<int64_t> threads = computes ? options.find<int64_t>("threads") : std::nullopt;
  require_cores_for(threads.value_or(1), processes.value_or(1));
  const std::optional<Launch> launch = detect_launch();
  if (launch) {
    require<UsageError>(processes.has_value(), "`gloam ", command.name, "` runs on one rank, but ", launch->launcher,
                        " started ", launch->size, ".");
    require<UsageError>(processes == 1 || launch->launcher == "--nproc", "--nproc starts ranks, but ", launch->launcher,
                        " has done that. Leave it out.");
    require<UsageError>(command.id != kEngine || launch->launcher == "--nproc", "an Engine starts its own ranks, but ",
                        launch->launcher, " has started ", launch->size, ". Run one Python process, and pass nproc.");
    log::set_quiet(launch->rank != 0);
    world = std::make_unique<World>(*launch, options.get<double>("timeout"));
  } else if (processes > 1) {
    mesh_settings(options).check(processes.value_or(1));
    return supervise(processes.value_or(1), arguments);
  } else {
    world = std::make_unique<World>();
  }
  world->require_agreement(shared_options(command, options));
  ops::prepare_cpu(threads.value_or(default_threads(*world)));
  if (computes && wants_gpu(options)) world->open_gpus(/*required=*/options.get<std::string>("device") == "cuda");
  if (gpu() == nullptr) bind_to_numa_nodes(*world);
  int status = 0;
  try {
    constexpr unsigned kLookInRunsFirst = kTraining | kAnswering | kEval | kExport;  // for their model
    command.action((command.id & kLookInRunsFirst) != 0 ? options : with_adapters_base(options, *world), *world);
  } catch (const Unfinished&) {
    status = kStoppedStatus;
  }
  world->leave();
  return status;
}

}  // namespace

void print(std::string_view text) { write_out(printable(text)); }

void print_marked(std::string_view text) {
  const bool colour = isatty(STDOUT_FILENO) != 0 && !environment("NO_COLOR");
  write_out(concat(colour ? "\033[1;32m" : "⟦", printable(text), colour ? "\033[0m" : "⟧"));
}

void print_result(const Options& options, const World& world, const Json& data, const std::string& text) {
  require_unchanged_mappings();
  if (world.leads()) print((options.get<bool>("json") ? to_line(data) : text) + '\n');
}

int run(const std::vector<std::string>& arguments) {
  (void)std::signal(SIGXFSZ, SIG_IGN);  // a file that outgrows its limit is then an error like a full disk
  end_with_caller();
  std::unique_ptr<World> world;
  try {
    return dispatch(arguments, world);
  } catch (const std::exception& error) {
    const int status = dynamic_cast<const UsageError*>(&error) != nullptr ? kWrongUsage : kFailure;
    if (world && world->size() > 1) world->abort(error, status);
    log::error(message_of(error));
    return status;
  }
}

}  // namespace gloam::cli
