// How answers are drawn, by gloam or by a server.
#include "cli/settings.h"
#include "cli/values.h"

namespace gloam::cli {
namespace {

using enum Kind;

// clang-format off
constexpr auto kGeneration = std::to_array<Option>({
    {"prompt", kText, "TEXT", "", kGenerate, "what the user says"},
    {"system", kText, "TEXT", "", kAnswering, "the system message of every conversation that has none of its own"},
    {"tools", kText, "FILE", "", kChat, "a JSON list of the tools that the model may call; you type their results"},
    {"chat", kFlag, "", "true", kGenerate, "go through the chat template; --no-chat continues the bare text"},
    {"thinking", kFlag, "", "", kAnswering, "switch the template's reasoning on or off (default: as the template has it, which is as a tuned model was taught)"},
    {"turns", kChoice, "last|all", "last", kGenerate, "which of a conversation's assistant turns to answer, each after the row's own turns before it"},
    {"num-generations", kInteger, "N", "1", kGenerate, "answers for each prompt of a dataset", 1, 65536},
    {"batch-size", kInteger, "N", "", kGenerate, "answers in flight, over all ranks together (default: 16 for each data- and context-parallel rank)", 1},
    {"max-new-tokens", kInteger, "N", "", kAnswering, "stop after so many (default: at an end token, or at the end of the model's context)", 1},
    {"stop-token", kRepeated, "TEXT", "", kAnswering, "one more token that ends an answer; repeat it to add more"},
    {"stop-id", kRepeated, "N", "", kAnswering, "the same, by its id"},
    {"temperature", kNumber, "X", "", kAnswering, "0 takes the likeliest token (default: 0, and 1 with --top-k, --top-p or --num-generations)"},
    {"top-k", kInteger, "N", "0", kAnswering, "sample from the N likeliest tokens; 0 sets no limit"},
    {"top-p", kNumber, "X", "1", kAnswering, "sample from the likeliest tokens that hold this much probability", 1e-9, 1},
});

constexpr auto kServer = std::to_array<Option>({
    {"server", kText, "URL", "", kVerify, "instead of a training step, prove that this vLLM or SGLang computes the model and the adapter, on --batch-size samples; its key is read from GLOAM_SERVER_API_KEY"},
    {"served-adapter", kText, "NAME", "", kVerify, "the name under which the server already has --adapter (default: have it load the folder, and unload it afterwards)"},
    {"server-tolerance", kNumber, "X", "0.1", kVerify, "the most by which its log-probabilities may differ from gloam's, in the mean", 1e-9},
    {"server-timeout", kDuration, "TIME", "10m", kVerify, "how long to wait for one of its replies"},
});
// clang-format on

}  // namespace

constinit const Section kGenerationSection{"Generation", false, kGeneration};
constinit const Section kServerSection{"Proving a server", false, kServer};

Sampling sampling_settings(const Options& options) {
  Sampling sampling{.rule = {.top_k = options.get<int64_t>("top-k"), .top_p = options.get<double>("top-p")},
                    .seed = options.get<uint64_t>("seed"),
                    .max_new_tokens = options.find<int64_t>("max-new-tokens"),
                    .answers_per_prompt = options.find<int64_t>("num-generations").value_or(1),
                    .batch_size = options.find<int64_t>("batch-size")};
  sampling.rule.temperature = options.find<double>("temperature").value_or(usual_temperature(sampling));
  if (sampling.rule.temperature == 0) options.warn_unused({"top-k", "top-p"}, "--temperature 0");
  return sampling;
}

PromptSettings prompt_settings(const Options& options) {
  using Texts = std::vector<std::string>;
  PromptSettings settings{.thinking = options.find<bool>("thinking"),
                          .all_turns = options.find<std::string>("turns") == "all",
                          .stop_tokens = options.find<Texts>("stop-token").value_or(Texts())};
  constexpr Option kId{"", kInteger, "", "", 0, ""};
  for (const std::string& text : options.find<Texts>("stop-id").value_or(Texts())) {
    settings.stop_tokens.push_back(parse_value(kId, text, "--stop-id"));
  }
  return settings;
}

ServerSettings server_settings(const Options& options) {
  require<UsageError>(!options.given("served-adapter") || options.given("adapter"),
                      "--served-adapter needs --adapter, the folder that it is compared with.");
  return {.url = options.get<std::string>("server"),
          .served_adapter = options.find<std::string>("served-adapter"),
          .samples = options.get<int64_t>("batch-size"),
          .tolerance = options.get<double>("server-tolerance"),
          .timeout = options.get<double>("server-timeout")};
}

}  // namespace gloam::cli
