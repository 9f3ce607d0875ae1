// The commands. Each runs on every rank, and only rank 0 prints its result.
#pragma once

#include <array>

#include "cli/options.h"
#include "parallel/world.h"

namespace gloam::cli {

// Thrown on every rank by a command that has ended in good order, but before its work was done.
class Unfinished : public std::exception {};

using Action = void(const Options& options, World& world);

Action run_train, run_eval, run_generate, run_chat, run_preview, run_prepare, run_init, run_export, run_inspect,
    run_plan, run_verify, run_verify_server, run_index_search, run_engine, run_translate;

struct Command {
  std::string_view name;
  Commands id;
  Action* action;
  std::string_view arguments;
  std::string_view summary;
};

inline constexpr auto kCommands = std::to_array<Command>({
    {"train", kTrain, run_train, "[RECIPE.yaml] --model M --dataset D --output-dir O",
     "Fine-tune, continue or pretrain a model"},
    {"eval", kEval, run_eval, "--model M [--adapter A] --dataset D",
     "Measure loss, perplexity and per-token log-probabilities"},
    {"generate", kGenerate, run_generate, "--model M [--adapter A] --prompt TEXT | --dataset D",
     "Answer a prompt, or the rows of a dataset in batches"},
    {"chat", kChat, run_chat, "--model M [--adapter A]", "Talk to a model in the terminal"},
    {"preview", kPreview, run_preview, "--model M --dataset D",
     "Show samples as the model sees them, and which tokens carry loss"},
    {"prepare", kPrepare, run_prepare, "[RECIPE.yaml] --model M --dataset D",
     "Fill the token cache ahead of a job, and report the samples' lengths"},
    {"verify", kVerify, run_verify, "[RECIPE.yaml] --model M --dataset D",
     "Prove a training set-up against the plain one, gradient by gradient, or prove a server"},
    {"index-search", kIndexSearch, run_index_search, "--model M --dataset D --keep N",
     "Find the IndexShare pattern that costs least loss"},
    {"inspect", kInspect, run_inspect, "--model M [--adapter A]",
     "Show what a checkpoint holds, and how far an adapter has moved it"},
    {"plan", kPlan, run_plan, "[RECIPE.yaml] --model M [--devices N --gpu NAME]",
     "Estimate a run's memory and speed from the config, and list the layouts that fit"},
    {"export", kExport, run_export, "--model M [--adapter A] --output-dir O",
     "Merge an adapter, change precision, prune indexers or reshard"},
    {"init", kInit, run_init, "--config FILE --output-dir O", "Write a randomly initialised checkpoint"},
    {"translate", kTranslate, run_translate, "FILE [--devices N]",
     "Print the recipe for a job of ms-swift, LLaMA-Factory, Axolotl or TRL"},
    {"engine", kEngine, run_engine, "--model M", "Hold a model for Python's gloam.Engine, which starts this command"},
});

// Writes to stdout at once, made printable. What cannot be written is an error.
void print(std::string_view text);

// The same, but so that it stands out: in colour on a terminal, and elsewhere in brackets.
void print_marked(std::string_view text);

// Prints a command's result on stdout: `data` under --json, and otherwise `text`.
void print_result(const Options& options, const World& world, const Json& data, const std::string& text);

// Runs the program, and returns its exit status.
int run(const std::vector<std::string>& arguments);

}  // namespace gloam::cli
