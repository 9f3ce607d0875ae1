// The hardware that `plan` lays a run out for.
#include "cli/settings/planning.h"
#include "base/machine.h"
#include "cli/settings.h"
#include "cli/values.h"
#include "kernels/cpu/threads.h"

namespace gloam::cli {
namespace {

using enum Kind;

constexpr int64_t kUsualDevicesPerMachine = 8;

// clang-format off
constexpr auto kHardware = std::to_array<Option>({
    {"devices", kInteger, "N", "", kPlan, "the ranks of the run (default: --nproc)", 1, 65536},
    {"devices", kInteger, "N", "", kTranslate, "that the job runs on, by which its batch is multiplied (default: a script's NPROC_PER_NODE, or else 1)", 1, 65536},
    {"gpu", kText, "NAME", "", kPlan, "plan for this card, with its memory and its speed: h100, h200, h800, h20, b200, a100, a100-40gb, l40s, rtx4090 or rtx3090"},
    {"device-memory", kBytes, "SIZE", "", kPlan, "of each; this plans for GPUs as fast as an H100, unless --gpu or --device cpu is given; 24GB is what a card sold as that has (default: this machine's free memory, shared among its ranks)"},
    {"disk-speed", kBytes, "SIZE", "2GB", kPlan, "that a machine reads in a second, of weights that do not fit its memory"},
    {"devices-per-machine", kInteger, "N", "", kPlan, "how many of them share a host (default: up to 8)", 1},
    {"host-memory", kBytes, "SIZE", "", kPlan, "of each machine with GPUs, for what is offloaded (default: enough)"},
});
// clang-format on

}  // namespace

constinit const Section kHardwareSection{"Hardware", false, kHardware};

Layout asked_layout(const Options& options, const TrainSettings& settings) {
  const bool gpu = is_for_gpu(options);
  require<UsageError>(
      gpu || (settings.job.execution.offload.names().empty() && !options.given("host-memory") && !options.given("gpu")),
      "--gpu, --offload and --host-memory have nothing to act on: this plan is for the CPU.");
  const auto processes = options.get<int64_t>("nproc");
  const int64_t ranks = options.find<int64_t>("devices").value_or(processes);
  require<UsageError>(!options.given("nproc") || ranks == processes, "--nproc ", processes, " and --devices ", ranks,
                      " contradict each other. Leave one out.");
  const int64_t usual = options.given("nproc") ? ranks : kUsualDevicesPerMachine;
  const int64_t on_machine = std::min(ranks, options.find<int64_t>("devices-per-machine").value_or(usual));
  settings.job.mesh.check(ranks);
  return {gpu, ranks, on_machine, settings.job.mesh, settings.job.execution};
}

const Card& planned_card(const Options& options) {
  if (!options.given("gpu")) return usual_card();
  std::string name = lower_case(options.get<std::string>("gpu"));
  std::erase_if(name, [](char letter) { return letter == ' ' || letter == '_'; });
  std::vector<std::string> names;
  for (const Card& card : known_cards()) {
    if (card.name == name) return card;
    names.emplace_back(card.name);
  }
  fail<UsageError>("--gpu knows ", join(names), ", and not ", options.get<std::string>("gpu"), ".",
                   suggestion(name, names),
                   " For another card, name the nearest of these, and give its --device-memory.");
}

Capacity planned_capacity(const Options& options, const Layout& layout) {
  const std::optional<double> device = options.find<double>("device-memory");
  if (!layout.gpu) {
    return {
        device.value_or(static_cast<double>(available_memory_bytes()) / static_cast<double>(layout.ranks_on_machine)),
        std::nullopt};
  }
  require<UsageError>(device || options.given("gpu"),
                      "a plan for GPUs needs --gpu or --device-memory, as in --gpu h100 or --device-memory 80GB.");
  const std::optional<double> host = options.find<double>("host-memory");
  return {device ? usable_bytes(*device) : planned_card(options).memory_bytes,
          host ? std::optional(usable_bytes(*host)) : std::nullopt};
}

Hardware planned_hardware(const Options& options, const Layout& layout, const Capacity& capacity) {
  const auto ranks = static_cast<double>(layout.ranks_on_machine);
  const double threads = options.find<double>("threads").value_or(static_cast<double>(kernels::thread_count()) / ranks);
  Hardware hardware = layout.gpu ? Hardware{planned_card(options).rates, capacity.host.value_or(HUGE_VAL)}
                                 : Hardware{measure_cpu(layout.execution.type, threads), capacity.device * ranks};
  hardware.rates.disk = options.get<double>("disk-speed");
  return hardware;
}

Freedom open_choices(const Options& options, const Layout& asked) {
  const auto open = [&](const char* name) { return !options.given(name); };
  return {.tensor = open("tensor-parallel"),
          .context = open("context-parallel"),
          .pipeline = open("pipeline-parallel"),
          .expert = open("expert-parallel"),
          .zero = open("zero"),
          .recompute = asked.execution.recompute == Recompute::kAuto,
          .offload = asked.execution.may_offload};
}

}  // namespace gloam::cli
