// Where and how a result is computed.
#include "cli/settings.h"
#include "device/gpu.h"

namespace gloam::cli {
namespace {

using enum Kind;

// clang-format off
constexpr auto kExecution = std::to_array<Option>({
    {"micro-batch-tokens", kInteger, "N", "", kComputing, "pack whole samples into micro-batches of up to N tokens; a longer one goes alone (default: on a GPU, as many as its memory allows; on a CPU 4096; a resumed run keeps its own)", 1},
    {"recompute", kChoice, "auto|none|partial|layer|nested", "auto", kUpdating, "rebuild each layer's activations in the backward pass; partial keeps attention's output; nested rebuilds attention once more, apart from the MLP; auto goes by a GPU's whole memory, or a CPU's free memory"},
    {"attention", kChoice, "auto|absorbed|expanded", "auto", kComputing, "MLA over the latent, or over per-head keys and values; auto chooses by position"},
    {"kernels", kChoice, "fast|reference", "fast", kComputing, "the tuned kernels, or their plain ATen references"},
    {"device", kChoice, "auto|cpu|cuda", "auto", kComputing, "where to compute; auto takes a GPU if the machine has one"},
    {"offload", kList, "base,activations,optimizer|auto|none", "", kComputing, "on a GPU, keep these on the host: frozen weights, the layers' inputs, the moments (default: auto, which offloads what it must to fit)"},
    {"threads", kInteger, "N", "", kComputing | kConverting, "for each rank (default: the machine's cores, shared among its ranks)", 1, 4096},
});

constexpr auto kRanks = std::to_array<Option>({
    {"nproc", kInteger, "N", "1", kComputing, "start N ranks on this machine; under torchrun, srun or mpirun the ranks are theirs", 1, 1024},
    {"tensor-parallel", kInteger, "N", "1", kComputing, "split heads, channels and the vocabulary", 1},
    {"sequence-parallel", kFlag, "", "true", kComputing, "split tokens over the tensor-parallel ranks between blocks"},
    {"context-parallel", kInteger, "N", "1", kComputing, "split each sample's tokens; in generation these ranks take different prompts", 1},
    {"pipeline-parallel", kInteger, "N", "1", kComputing, "split the layers; the ranks left over are data parallel", 1},
    {"expert-parallel", kInteger, "N", "1", kComputing, "spread the experts over N of a stage's ranks, whatever their other axes", 1},
    {"zero", kChoice, "0|1|3", "1", kComputing, "replicas shard nothing, the optimizer's state, or the weights too"},
    {"timeout", kNumber, "SECONDS", "1800", kComputing, "how long a rank waits for the others in one exchange", 1, 1e6},
});
// clang-format on

}  // namespace

constinit const Section kExecutionSection{"Speed and memory (these never change the result beyond rounding)", false,
                                          kExecution};
constinit const Section kRanksSection{"Ranks (nor do these)", false, kRanks};

MeshSettings mesh_settings(const Options& options) {
  return {.tensor = options.get<int64_t>("tensor-parallel"),
          .context = options.get<int64_t>("context-parallel"),
          .pipeline = options.get<int64_t>("pipeline-parallel"),
          .expert = options.get<int64_t>("expert-parallel"),
          .sequence_parallel = options.get<bool>("sequence-parallel"),
          .zero = std::stoi(options.get<std::string>("zero"))};
}

bool offloads_as_needed(const Options& options) {
  return !options.given("offload") || options.get<Json>("offload") == Json::array({"auto"});
}

Offload offload_settings(const Options& options) {
  const std::vector<std::string> known{"base", "activations", "optimizer"};
  auto named = options.find<std::vector<std::string>>("offload").value_or(std::vector<std::string>());
  if (named == std::vector<std::string>{"none"} || offloads_as_needed(options)) named.clear();
  for (const std::string& name : named) {
    require<UsageError>(std::ranges::count(known, name) > 0, "--offload takes ", join(known),
                        ", or else auto or none, and not ", name, ".", suggestion(name, known));
  }
  const auto has = [&](const std::string& name) { return std::ranges::count(named, name) > 0; };
  const Offload offload{has(known[0]), has(known[1]), has(known[2])};
  require<UsageError>(!offload.base || options.find<std::string>("tuner") != "full",
                      "--offload base has nothing to act on: --tuner full freezes no matrix.");
  const std::string recompute = options.find<std::string>("recompute").value_or("auto");
  require<UsageError>(
      !offload.activations || (recompute != "none" && recompute != "partial"),
      "--offload activations keeps only each layer's input, and so needs --recompute layer, nested or auto.");
  return offload;
}

bool is_for_gpu(const Options& options) {
  if (options.command() != kPlan) return gpu() != nullptr;
  const auto device = options.get<std::string>("device");
  return device == "cuda" || (device == "auto" && (options.given("device-memory") || options.given("gpu") ||
                                                   !offload_settings(options).names().empty()));
}

ExecutionSettings execution_settings(const Options& options) {
  require<UsageError>(offload_settings(options).names().empty() || gpu() != nullptr || options.command() == kPlan,
                      "--offload has nothing to act on: this run computes on the CPU.");
  const auto recompute = [&] {
    return options.choose<Recompute>("recompute", {{"auto", Recompute::kAuto},
                                                   {"none", Recompute::kNone},
                                                   {"partial", Recompute::kPartial},
                                                   {"layer", Recompute::kLayer},
                                                   {"nested", Recompute::kNested}});
  };
  const at::ScalarType usual = is_for_gpu(options) ? at::kBFloat16 : at::kFloat;
  return {.type = options.choose<at::ScalarType>(
              "dtype", {{"auto", usual}, {"float32", at::kFloat}, {"bfloat16", at::kBFloat16}}),
          .attention = options.choose<AttentionForm>("attention", {{"auto", AttentionForm::kAuto},
                                                                   {"absorbed", AttentionForm::kAbsorbed},
                                                                   {"expanded", AttentionForm::kExpanded}}),
          .kernels = options.choose<ops::Kernels>(
              "kernels", {{"fast", ops::Kernels::kFast}, {"reference", ops::Kernels::kReference}}),
          .micro_batch_tokens = options.find<int64_t>("micro-batch-tokens"),
          .recompute = (options.command() & kUpdating) != 0 ? recompute() : Recompute::kNone,
          .offload = offload_settings(options),
          .may_offload = offloads_as_needed(options)};
}

}  // namespace gloam::cli
