#include "tasks/index_search.h"

#include "base/log.h"
#include "base/progress.h"
#include "tasks/job.h"

namespace gloam {
namespace {

using Layers = std::vector<int64_t>;

Layers layers_with_indexers(const Model& model) {
  Layers layers;
  for (int64_t layer = 0; layer < model.layers(); ++layer) {
    if (model.layer(layer).mixer().selector() == Selector::kOwnIndexer) layers.push_back(layer);
  }
  return layers;
}

std::string uniform_pattern(std::string pattern, const Layers& indexers, int64_t keep) {
  for (const int64_t layer : indexers) pattern[layer] = 'S';
  for (int64_t kept = 0; kept < keep; ++kept) pattern[indexers[kept * std::ssize(indexers) / keep]] = 'F';
  return pattern;
}

// At random, since a dataset is often sorted, or is several in a row. The same data always gives the same draw.
Batch draw_samples(const Job& job, int64_t most_samples) {
  const int64_t size = job.dataset().size();
  std::vector<int64_t> indices = SampleOrder({{size, 1}}, 0).first(std::min(size, most_samples));
  std::ranges::sort(indices);
  if (most_samples < size) {
    log::info("Searching on ", most_samples, " of ", counted(size, "sample"),
              ", drawn at random: see --search-samples.");
  }
  return job.batch(indices);
}

}  // namespace

std::vector<SearchRound> search_index_pattern(const JobSettings& settings, int64_t keep, int64_t most_samples,
                                              World& world) {
  Job job(settings, world);
  const Model& model = job.engine().model();
  require(model.can_share_selections(), "index-search has nothing to act on: ", model.file_config().text("model_type"),
          " models do not share selections.");
  const Layers indexers = layers_with_indexers(model);
  require<UsageError>(keep <= std::ssize(indexers), "--keep ", keep, " is more than the ",
                      counted(std::ssize(indexers), "indexer"), " of the pattern ", model.index_pattern(), ".");
  const Batch batch = draw_samples(job, most_samples);
  require(batch.labelled() > 0, "no token of these samples carries loss. `gloam preview` shows them.");
  const int64_t longest = std::ranges::max(batch.lengths());
  const int64_t reach = model.config().size("index_topk") + model.config().size("index_kpool", 1);
  require(longest > reach, "every pattern gives the same loss on these samples: the longest has ", longest,
          " tokens, and an indexer matters only beyond ", reach, ". Use longer ones, or a larger --max-length.");

  const auto score = [&](const std::vector<std::string>& patterns) {
    std::vector<double> losses = job.engine().losses_under(patterns, batch);
    require(std::ranges::all_of(losses, [](double loss) { return std::isfinite(loss); }),
            "the loss is not finite. Check the model's weights.");
    return losses;
  };
  const std::string& start = model.index_pattern();
  const ScoredPattern whole{start, score({start}).front()};
  std::vector<SearchRound> rounds{{std::ssize(indexers), whole, whole}};
  Progress progress("round", std::ssize(indexers) - keep);
  for (int64_t kept = std::ssize(indexers) - 1; kept >= keep; --kept) {
    const std::string trunk = rounds.back().searched.pattern;
    std::vector<std::string> variants{trunk};
    for (const int64_t layer : std::span(indexers).subspan(1)) {  // the first has no selection to share
      if (trunk[layer] == 'F') variants.emplace_back(trunk)[layer] = 'S';
    }
    variants.push_back(uniform_pattern(start, indexers, kept));
    const std::vector<double> losses = score(variants);
    const auto best = std::min_element(losses.begin() + 1, losses.end() - 1);
    rounds.push_back({kept, {variants[best - losses.begin()], *best}, {variants.back(), losses.back()}});
    progress.update(std::ssize(rounds) - 1, batch.tokens() * std::ssize(variants), *best);
  }
  return rounds;
}

}  // namespace gloam
