#include "cli/option_table.h"

#include <array>

namespace gloam::cli {
namespace {

using enum Kind;

constexpr unsigned kTraining = kTrain | kVerify;
constexpr unsigned kJobs = kTraining | kEval;
constexpr unsigned kComputing = kJobs | kGenerate;
constexpr unsigned kReadingData = kJobs | kPreview;
constexpr unsigned kConverting = kInit | kExport;
constexpr unsigned kAll = kComputing | kPreview | kConverting;
constexpr double kBelowOne = 1 - 1e-12;

// clang-format off
constexpr auto kInputs = std::to_array<Option>({
    {"model", kText, "FOLDER|ID", "", kAll & ~kInit, "a Hugging Face checkpoint folder, or a hub id"},
    {"adapter", kText, "FOLDER|ID", "", kComputing | kExport, "a PEFT adapter; training starts from it, with its own rank, alpha and targets"},
    {"dataset", kRepeated, "FILE", "", kReadingData, "JSON Lines with messages, text or input_ids rows; repeat it to add files"},
    {"config", kText, "FILE", "", kInit, "a config.json; tokenizer files beside it are copied too"},
});

constexpr auto kModelAndData = std::to_array<Option>({
    {"layers", kInteger, "N", "", kComputing | kConverting, "use only the first N decoder layers", 1},
    {"index-pattern", kText, "FSSF...", "", kComputing | kConverting, "share selections by this pattern, not the config's: an F layer runs its indexer"},
    {"dtype", kChoice, "float32|bfloat16", "float32", kComputing, "the precision of activations; trained weights are always float32"},
    {"max-length", kInteger, "N", "4096", kReadingData, "the most tokens in a sample", 1},
    {"overlong", kChoice, "truncate|drop|error", "truncate", kReadingData, "what happens to longer samples, which are counted aloud"},
    {"earlier-reasoning", kChoice, "template|keep|mask|split", "template", kReadingData, "what to do with turns whose reasoning the chat template drops"},
    {"seed", kInteger, "N", "0", kTraining | kGenerate | kInit, "for new weights, the order of samples, and sampling", 0, 9e15},
});

constexpr auto kTuning = std::to_array<Option>({
    {"tuner", kChoice, "lora|full", "lora", kTraining, "what trains; full leaves out indexers and router biases"},
    {"lora-rank", kInteger, "N", "", kTraining, "the rank of a new adapter (default: 16)", 1, 65536},
    {"lora-alpha", kNumber, "X", "", kTraining, "it adds alpha / rank times B A (default: twice the rank)", 1e-9},
    {"lora-dropout", kNumber, "0", "", kTraining, "only 0, which lets an adapter that was saved with dropout train without it", 0, 1},
    {"target-modules", kList, "A,B", "", kTraining, "module names as in PEFT; experts adds the routed experts (default: all-linear, which leaves out indexers, routers, routed experts and the head)"},
    {"batch-size", kInteger, "N", "8", kTraining, "samples in one optimizer step, over all ranks together", 1},
    {"shuffle", kFlag, "", "true", kTraining, "draw a new order of samples for each epoch"},
    {"optimizer", kChoice, "adamw|sgd", "adamw", kTraining, "AdamW as in torch, or SGD with no momentum"},
    {"learning-rate", kNumber, "X", "", kTraining, "the peak rate (default: 2e-4 for lora, 2e-5 for full)"},
    {"lr-scheduler", kChoice, "constant|linear|cosine|wsd", "cosine", kTraining, "how the rate falls after warm-up"},
    {"warmup-steps", kInteger, "N", "0", kTraining, "steps over which the rate rises from 0"},
    {"warmup-ratio", kNumber, "X", "0", kTraining, "the same, as a share of the run", 0, 1},
    {"decay-ratio", kNumber, "X", "0.1", kTraining, "the last share of the run, over which wsd falls linearly", 0, 1},
    {"min-learning-rate", kNumber, "X", "0", kTraining, "the rate that the schedule falls to"},
    {"adam-beta1", kNumber, "X", "0.9", kTraining, "the decay of AdamW's mean gradient", 0, kBelowOne},
    {"adam-beta2", kNumber, "X", "0.999", kTraining, "the decay of its mean squared gradient", 0, kBelowOne},
    {"adam-epsilon", kNumber, "X", "1e-8", kTraining, "added to the root of the latter", 1e-30},
    {"weight-decay", kNumber, "X", "0", kTraining, "for trained tensors of two or more dimensions"},
    {"max-grad-norm", kNumber, "X", "1", kTraining, "clip the gradient to this global norm; 0 turns that off"},
});

constexpr auto kLength = std::to_array<Option>({
    {"epochs", kNumber, "X", "1", kTraining, "times through the data", 1e-9, 1e6},
    {"max-steps", kInteger, "N", "", kTraining, "steps in the run, instead of --epochs", 1},
});

constexpr auto kGeneration = std::to_array<Option>({
    {"prompt", kText, "TEXT", "", kGenerate, "what the user says"},
    {"system", kText, "TEXT", "", kGenerate, "a system message before it"},
    {"chat", kFlag, "", "true", kGenerate, "go through the chat template; --no-chat continues the bare text"},
    {"thinking", kFlag, "", "", kGenerate, "switch the template's reasoning on or off (default: as the template has it)"},
    {"max-new-tokens", kInteger, "N", "256", kGenerate, "stop after so many", 1},
    {"temperature", kNumber, "X", "0", kGenerate, "0 takes the likeliest token"},
    {"top-p", kNumber, "X", "1", kGenerate, "sample from the likeliest tokens that hold this much probability", 1e-9, 1},
});

constexpr auto kOutput = std::to_array<Option>({
    {"output-dir", kText, "FOLDER", "", kTraining | kConverting, "where the results go"},
    {"overwrite", kFlag, "", "false", kTraining | kConverting, "replace the results that it holds"},
    {"resume", kFlag, "", "false", kTraining, "go on from its newest checkpoint, on any layout"},
    {"save-steps", kInteger, "N", "0", kTraining, "write checkpoint-STEP/ every N steps; 0 writes none"},
    {"save-dtype", kChoice, "float32|bfloat16", "", kTraining | kConverting, "the precision of saved weights (default: each as it came, and float32 for adapters)"},
    {"max-shard-size", kBytes, "SIZE", "5GB", kConverting, "the most bytes of weights in one file"},
    {"logprobs", kText, "FILE", "", kEval, "write each token's log-probability, a JSON line for each sample"},
    {"limit", kInteger, "N", "", kPreview, "show the first N samples (default: 3, and all with --json)", 1},
    {"json", kFlag, "", "false", kAll, "print the result as JSON"},
});

constexpr auto kExecution = std::to_array<Option>({
    {"micro-batch-tokens", kInteger, "N", "4096", kJobs, "pack whole samples into passes of up to N tokens; a longer one goes alone", 1},
    {"recompute", kChoice, "auto|none|layer", "auto", kTraining, "rebuild each layer's activations in the backward pass; auto goes by the memory at hand"},
    {"attention", kChoice, "auto|absorbed|expanded", "auto", kComputing, "MLA over the latent, or over per-head keys and values; auto chooses by position"},
    {"kernels", kChoice, "fast|reference", "fast", kComputing, "the tuned kernels, or their plain ATen twins"},
    {"device", kChoice, "cpu", "cpu", kComputing, "where to compute"},
    {"threads", kInteger, "N", "", kComputing | kConverting, "for each rank (default: the machine's cores, shared among its ranks)", 1, 4096},
});

constexpr auto kRanks = std::to_array<Option>({
    {"nproc", kInteger, "N", "1", kJobs, "start N ranks on this machine; under torchrun, srun or mpirun the ranks are theirs", 1, 1024},
    {"tensor-parallel", kInteger, "N", "1", kJobs, "split heads, channels and the vocabulary", 1},
    {"sequence-parallel", kFlag, "", "true", kJobs, "split tokens over the tensor-parallel ranks between blocks"},
    {"context-parallel", kInteger, "N", "1", kJobs, "split each sample's tokens", 1},
    {"pipeline-parallel", kInteger, "N", "1", kJobs, "split the layers; the ranks left over are data parallel", 1},
    {"expert-parallel", kInteger, "N", "1", kJobs, "spread the experts over N of a stage's ranks, whatever their other axes", 1},
    {"zero", kChoice, "0|1|3", "1", kJobs, "replicas shard nothing, the optimizer's state, or the weights too"},
    {"timeout", kNumber, "SECONDS", "1800", kJobs, "how long a rank waits for the others in one exchange", 1, 1e6},
});
// clang-format on

constexpr auto kSections = std::to_array<Section>({
    {"Inputs", false, kInputs},
    {"Model and data", true, kModelAndData},
    {"Tuning", true, kTuning},
    {"Length of the run", false, kLength},
    {"Generation", false, kGeneration},
    {"Output", false, kOutput},
    {"Speed and memory (these never change the result beyond rounding)", false, kExecution},
    {"Ranks (nor do these)", false, kRanks},
});

}  // namespace

std::span<const Section> option_sections() { return kSections; }

}  // namespace gloam::cli
