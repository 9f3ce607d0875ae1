#include "cli/commands.h"
#include "cli/run_result.h"
#include "cli/settings.h"
#include "tasks/evaluate.h"

namespace gloam::cli {
namespace {

std::string describe(const Evaluation& result) {
  return concat(result.labelled_tokens == 0
                    ? "no loss"
                    : concat("loss ", fixed(result.loss(), 4), ", perplexity ", fixed(std::exp(result.loss()), 2),
                             ", token accuracy ", fixed(result.accuracy(), 3)),
                ", over ", counted(result.labelled_tokens, "labelled token"), " in ",
                counted(result.samples, "sample"));
}

void print_losses(const Options& options, const World& world, const Losses& losses) {
  const auto& [preferred, rejected] = losses;
  Json data{{"loss", preferred.loss()},  // with no label, null in JSON
            {"perplexity", std::exp(preferred.loss())},
            {"token_accuracy", preferred.accuracy()},
            {"samples", preferred.samples},
            {"tokens", preferred.tokens},
            {"labelled_tokens", preferred.labelled_tokens}};
  if (rejected.samples == 0) return print_result(options, world, data, describe(preferred));
  data["rejected_loss"] = rejected.loss();
  print_result(options, world, data, concat("chosen: ", describe(preferred), "\nrejected: ", describe(rejected)));
}

void print_answers(const Options& options, const World& world, const Json& metrics) {
  const char* measure = metrics.contains("reward") ? "reward" : "teacher_kl";
  print_result(options, world, metrics,
               concat(measure, " ", fixed(metrics.at(measure), 4), ", over an answer to each of ",
                      counted(metrics.at("prompts"), "prompt"), ", of ", fixed(metrics.at("answer_tokens"), 1),
                      " tokens in the mean"));
}

}  // namespace

void run_eval(const Options& typed, World& world) {
  const Options options = with_result_of_recipe(typed, world);
  const JobSettings settings = job_settings(options);
  const std::optional<std::string> logprobs = options.find<std::string>("logprobs");
  if (settings.data.example != Example::kPrompt) {
    return print_losses(options, world, evaluate(settings, logprobs, world));
  }
  require<UsageError>(!logprobs,
                      "--logprobs scores given answers, and this --objective draws its own. `gloam generate` "
                      "writes those with their log-probabilities.");
  print_answers(options, world, evaluate_answers(settings, world));
}

}  // namespace gloam::cli
