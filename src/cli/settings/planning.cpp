// The hardware that `plan` lays a run out for.
#include "cli/settings/planning.h"
#include "base/machine.h"
#include "cli/settings.h"

namespace gloam::cli {
namespace {

using enum Kind;

constexpr int64_t kUsualDevicesPerMachine = 8;

// clang-format off
constexpr auto kHardware = std::to_array<Option>({
    {"devices", kInteger, "N", "", kPlan, "the ranks of the run (default: --nproc)", 1, 65536},
    {"devices", kInteger, "N", "", kTranslate, "that the job runs on, by which its batch is multiplied (default: a script's NPROC_PER_NODE, or else 1)", 1, 65536},
    {"device-memory", kBytes, "SIZE", "", kPlan, "of each; this plans for GPUs, unless --device is cpu (default: this machine's free memory, shared among its ranks)"},
    {"devices-per-machine", kInteger, "N", "", kPlan, "how many of them share a host (default: up to 8)", 1},
    {"host-memory", kBytes, "SIZE", "", kPlan, "of each machine with GPUs, for what is offloaded (default: enough)"},
});
// clang-format on

}  // namespace

constinit const Section kHardwareSection{"Hardware", false, kHardware};

Layout asked_layout(const Options& options, const TrainSettings& settings) {
  const bool gpu = is_for_gpu(options);
  require<UsageError>(gpu || (!options.given("offload") && !options.given("host-memory")),
                      "--offload and --host-memory have nothing to act on: this plan is for the CPU.");
  const auto processes = options.get<int64_t>("nproc");
  const int64_t ranks = options.find<int64_t>("devices").value_or(processes);
  require<UsageError>(!options.given("nproc") || ranks == processes, "--nproc ", processes, " and --devices ", ranks,
                      " contradict each other. Leave one out.");
  const int64_t usual = options.given("nproc") ? ranks : kUsualDevicesPerMachine;
  const int64_t on_machine = std::min(ranks, options.find<int64_t>("devices-per-machine").value_or(usual));
  settings.job.mesh.check(ranks);
  return {gpu, ranks, on_machine, settings.job.mesh, settings.job.execution};
}

Capacity planned_capacity(const Options& options, const Layout& layout) {
  const std::optional<double> device = options.find<double>("device-memory");
  require<UsageError>(device || !layout.gpu, "--device-memory is needed to plan for GPUs, as in --device-memory 80GB.");
  return {device.value_or(static_cast<double>(available_memory_bytes()) / static_cast<double>(layout.ranks_on_machine)),
          options.find<double>("host-memory")};
}

Freedom open_choices(const Options& options, const Layout& asked) {
  const auto open = [&](const char* name) { return !options.given(name); };
  return {.tensor = open("tensor-parallel"),
          .context = open("context-parallel"),
          .pipeline = open("pipeline-parallel"),
          .expert = open("expert-parallel"),
          .zero = open("zero"),
          .recompute = asked.execution.recompute == Recompute::kAuto,
          .offload = open("offload")};
}

}  // namespace gloam::cli
