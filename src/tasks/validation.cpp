#include "tasks/validation.h"

#include "base/random.h"

namespace gloam {
namespace {

// Indexers do not count. They learn to imitate attention, and in a dense warm-up the language loss does not see them.
bool trains_the_language_model(const Model& model) {
  return std::ranges::any_of(model.registry().parameters, [](const Parameter& parameter) {
    return parameter.changes() && parameter.role != Role::kIndexer && !parameter.in_mtp_block;
  });
}

class RememberingScorer final : public Scorer {
 public:
  RememberingScorer(Engine& engine, Tensors& of_reference) : Scorer(engine), of_reference_(&of_reference) {}

  Tensor logprobs(const Batch& batch, const LogprobsOptions& options) override {
    if (!options.starting_values) return Scorer::logprobs(batch, options);
    if (next_ == of_reference_->size()) of_reference_->push_back(Scorer::logprobs(batch, options));
    return (*of_reference_)[next_++];
  }

 private:
  Tensors* of_reference_;
  size_t next_ = 0;
};

}  // namespace

Validation::Validation(const LossTerms& losses, Job& job, World& world) {
  const DataSettings& settings = job.dataset().settings();
  if (!trains_the_language_model(job.engine().model())) ranked_by_ = losses;
  if (settings.held_out_share > 0) sets_.push_back({"held-out", job.dataset().held_out()});
  TextWorker worker;
  const int64_t vocabulary = job.engine().model().config().size("vocab_size");
  for (const NamedSource& set : settings.eval_sets) {
    world.machine_leaders_first([&] {
      sets_.push_back({set.name, Dataset(settings.applied_to(set.source), job.engine().loaded().folders().text,
                                         vocabulary, worker)});
    });
  }
  Json facts{{"the number of sets to evaluate on", sets_.size()}};
  for (const auto& [name, dataset, of_reference] : sets_) {
    require(dataset.has_labels(), "no token of the set ", name, " carries loss, so it cannot be evaluated on.");
    facts[concat("the tokens of the set ", name)] = concat(std::hex, dataset.fingerprint());
  }
  world.require_agreement(facts);
}

std::string Validation::fingerprint() const {
  const Set& set = sets_.front();
  return concat(std::hex, derive(set.dataset.fingerprint(), ranked_by_ ? set.name + " by its objective" : set.name));
}

std::vector<Validation::Score> Validation::score(Method& method, Engine& engine, Moment moment) {
  std::vector<Score> scores;
  scores.reserve(sets_.size());
  for (Set& set : sets_) {
    RememberingScorer scorer(engine, set.of_reference);
    scores.push_back({set.name, method.evaluate(scorer, set.dataset, moment)});
  }
  has_scored_ = true;
  return scores;
}

double Validation::rank(Score& first, const Method& method, Engine& engine) const {
  if (ranked_by_) {
    return first.objective.emplace(measure_objective(sets_.front().dataset, ranked_by_->language, engine));
  }
  const double measure = first.metrics.at(method.traits().measure);
  return method.traits().measure_rises ? -measure : measure;
}

}  // namespace gloam
