#include "cli/commands.h"
#include "cli/run_result.h"
#include "cli/settings.h"
#include "tasks/evaluate.h"

namespace gloam::cli {

void run_eval(const Options& typed, World& world) {
  const Options options = with_result_of_recipe(typed);
  const Evaluation result = evaluate(job_settings(options), options.find<std::string>("logprobs"), world);
  const double loss = result.summed_loss / static_cast<double>(result.labelled_tokens);  // with no label, null in JSON
  print_result(
      options, world,
      {{"loss", loss},
       {"perplexity", std::exp(loss)},
       {"samples", result.samples},
       {"tokens", result.tokens},
       {"labelled_tokens", result.labelled_tokens}},
      concat(result.labelled_tokens == 0 ? "no loss"
                                         : concat("loss ", fixed(loss, 4), ", perplexity ", fixed(std::exp(loss), 2)),
             ", over ", counted(result.labelled_tokens, "labelled token"), " in ", counted(result.samples, "sample")));
}

}  // namespace gloam::cli
