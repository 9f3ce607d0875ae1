#include "tasks/telling_step.h"

#include "base/log.h"
#include "tasks/coverage.h"

namespace gloam {
namespace {

void break_ties(Tensor& rewards) {
  const Tensor idle = idle_groups(rewards);
  if (!idle.any().item<bool>()) return;
  log::info("The answers to ", counted(idle.sum().item<int64_t>(), "prompt"),
            " have equal rewards, which would prove nothing. They are ranked in their order instead.");
  rewards = at::where(idle.unsqueeze(1), at::arange(rewards.size(1), at::kDouble), rewards);
}

}  // namespace

Experience first_telling_experience(Job& job, const TrainSettings& settings, Method& method) {
  const bool needs_labels = settings.tuning.losses.language;
  require(job.dataset().has_labels() || !needs_labels,
          "no token of the dataset carries loss. `gloam preview` shows the samples as the model sees them.");
  Feed feed(settings.order, job.dataset());
  const int64_t steps = feed.last_step();
  for (int64_t step = 1, drawn = 0; step <= steps && drawn < job.dataset().examples(); ++step) {
    const std::vector<int64_t> examples = feed.next();
    drawn += std::ssize(examples);
    Experience experience = method.gather(job.engine(), job.dataset(), examples, {step, steps});
    const Batch batch(experience.samples);
    if (needs_labels && batch.labelled() == 0) continue;
    if (!Coverage(job.engine().model(), batch).exercises_what_trains()) continue;
    if (step > 1) {
      log::info("Step ", step, " is the first whose samples can try attention, so it is the one to verify.");
    }
    if (experience.rewards.defined()) break_ties(experience.rewards);
    return experience;
  }
  fail("this run cannot try attention: no token that ",
       needs_labels ? "carries loss has two different tokens" : "an indexer scores has two different keys or pools",
       " before it. Use longer samples.");
}

}  // namespace gloam
