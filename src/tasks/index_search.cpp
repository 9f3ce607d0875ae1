#include "tasks/index_search.h"

#include "base/log.h"
#include "base/progress.h"
#include "device/gpu.h"
#include "engine/micro_batches.h"
#include "tasks/job.h"
#include "plan/micro_batch_size.h"
#include "engine/replicas.h"
#include "engine/stage_link.h"
#include "engine/weight_stream.h"

namespace gloam {
namespace {

using Layers = std::vector<int64_t>;

// Scores variants of a pattern. A variant starts from the pattern's activations at the first layer where they differ.
class PatternScorer {
 public:
  PatternScorer(Model& model, const ExecutionSettings& settings, const Batch& batch)
      : model_(model),
        settings_(settings),
        batch_(batch),
        units_(model.held_units()),
        passes_(
            pack(batch.lengths(), model.mesh().data.size(), pass_tokens(settings, model)).at(model.mesh().data.rank())),
        replicas_(model),
        weight_stream_(model),
        link_(model.mesh().pipeline, +1) {}

  // The mean loss under each variant, on every rank.
  std::vector<double> score(const std::string& trunk, const std::vector<std::string>& variants) {
    const ops::KernelScope kernels(settings_.kernels, settings_.type);
    const at::NoGradGuard no_gradient;
    std::vector<Branch> branches;
    branches.reserve(variants.size());
    const Tensor sums = at::zeros({std::ssize(variants)}, at::device(compute_device()).dtype(at::kDouble));
    for (const std::string& variant : variants) {
      const int64_t first_difference = std::ranges::mismatch(variant, trunk).in1 - variant.begin();
      branches.push_back({variant, first_difference + 1, sums[std::ssize(branches)]});
    }
    std::ranges::stable_sort(branches, {}, &Branch::unit);
    for (const PassMembers& members : passes_) {
      run_pass(batch_.make_pass(members, model_, settings_.attention, Predict::kLabels), trunk, branches);
    }
    link_.flush();
    const Tensor losses = model_.mesh().all.all_reduce(sums.cpu()) / batch_.labelled();
    require(losses.isfinite().all().item<bool>(), "the loss is not finite. Check the model's weights.");
    return {losses.const_data_ptr<double>(), losses.const_data_ptr<double>() + losses.numel()};
  }

 private:
  struct Branch {
    std::string pattern;
    int64_t unit;  // where it leaves the trunk
    Tensor summed_loss;
  };

  // A stage gets and sends the branches in the order in which they left the trunk, and then the trunk.
  void run_pass(const PackedPass& packed, const std::string& trunk, const std::vector<Branch>& branches) {
    auto branch = branches.begin();
    for (; branch != branches.end() && branch->unit < units_.begin; ++branch) finish(packed, *branch, receive());
    if (branch == branches.end()) return;
    State state = units_.begin > 0 ? receive() : State{};
    for (int64_t unit = units_.begin; unit < units_.end; ++unit) {
      for (; branch != branches.end() && branch->unit == unit; ++branch) finish(packed, *branch, state);
      if (branch == branches.end()) return;
      state = run_unit(unit, packed, trunk, state);
    }
    link_.send({state.hidden, state.selection});
  }

  State receive() const {
    const Tensors received = link_.receive(2);
    return {received[0], received[1]};
  }

  void finish(const PackedPass& packed, const Branch& branch, State state) {
    for (int64_t unit = std::max(branch.unit, units_.begin); unit < units_.end; ++unit) {
      state = run_unit(unit, packed, branch.pattern, state);
    }
    if (!units_.contains(model_.head_unit())) return link_.send({state.hidden, state.selection});
    if (model_.mesh().tensor.rank() == 0) branch.summed_loss.add_(state.hidden);
  }

  // The head's "hidden" is its summed loss.
  State run_unit(int64_t unit, const PackedPass& packed, const std::string& pattern, const State& input) {
    const Decoder& decoder = model_.decoder();
    const std::optional<int64_t> next_unit = units_.contains(unit + 1) ? std::optional(unit + 1) : std::nullopt;
    weight_stream_.acquire(unit, next_unit);
    replicas_.gather_weights(unit, next_unit);
    State output;
    if (unit == 0) {
      output.hidden = decoder.embedding.forward(packed.pass, settings_.type);
    } else if (unit == model_.head_unit()) {
      output.hidden = decoder.head.loss(decoder.head.features(input.hidden), packed.pass, packed.targets)
                          .logprobs.sum(at::kDouble)
                          .neg();
    } else {
      // A layer that is handed a selection does not run its indexer.
      Choices choices{.selection = pattern[unit - 1] == 'S' ? input.selection : Tensor(), .experts = {}};
      output = decoder.layers[unit - 1].forward(input, packed.pass, choices);
    }
    replicas_.release_weights(unit);
    weight_stream_.release(unit);
    return output;
  }

  const Model& model_;
  const ExecutionSettings& settings_;
  const Batch& batch_;
  Range units_;
  std::vector<PassMembers> passes_;
  Replicas replicas_;
  WeightStream weight_stream_;
  StageLink link_;
};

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
  const OrderSettings once{.batch_size = most_samples, .max_steps = {}, .epochs = 1, .shuffle = true, .seed = 0};
  std::vector<int64_t> indices = SampleOrder(once, size).batch(1);
  std::ranges::sort(indices);
  if (most_samples < size) {
    log::info("Searching on ", most_samples, " of ", counted(size, "sample"),
              ", drawn at random: see --search-samples.");
  }
  return Batch(job.samples(indices));
}

}  // namespace

std::vector<SearchRound> search_index_pattern(const JobSettings& settings, int64_t keep, int64_t most_samples,
                                              World& world) {
  Job job(settings, {}, world);
  Model& model = job.model();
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

  PatternScorer scorer(model, job.execution(), batch);
  const std::string& start = model.index_pattern();
  const ScoredPattern whole{start, scorer.score(start, {start}).front()};
  std::vector<SearchRound> rounds{{std::ssize(indexers), whole, whole}};
  Progress progress("round", std::ssize(indexers) - keep);
  for (int64_t kept = std::ssize(indexers) - 1; kept >= keep; --kept) {
    const std::string trunk = rounds.back().searched.pattern;
    std::vector<std::string> variants;
    for (const int64_t layer : std::span(indexers).subspan(1)) {  // the first has no selection to share
      if (trunk[layer] == 'F') variants.emplace_back(trunk)[layer] = 'S';
    }
    variants.push_back(uniform_pattern(start, indexers, kept));
    const std::vector<double> losses = scorer.score(trunk, variants);
    const auto best = std::min_element(losses.begin(), losses.end() - 1);
    rounds.push_back({kept, {variants[best - losses.begin()], *best}, {variants.back(), losses.back()}});
    progress.update(std::ssize(rounds) - 1, batch.tokens() * std::ssize(variants), *best);
  }
  return rounds;
}

}  // namespace gloam
