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

}  // namespace

Validation::Validation(const DataSettings& settings, const LossTerms& losses, Job& job, World& world) {
  if (!trains_the_language_model(job.engine().model())) ranked_by_ = losses;
  if (settings.held_out_share > 0) sets_.emplace_back("held-out", job.dataset().held_out());
  TextWorker worker;
  const int64_t vocabulary = job.engine().model().config().size("vocab_size");
  for (const NamedSource& set : settings.eval_sets) {
    world.machine_leaders_first([&] {
      sets_.emplace_back(
          set.name, Dataset(settings.applied_to(set.source), job.engine().loaded().folders().text, vocabulary, worker));
    });
  }
  Json facts{{"the number of sets to evaluate on", sets_.size()}};
  for (const auto& [name, dataset] : sets_) {
    require(dataset.has_labels(), "no token of the set ", name, " carries loss, so it cannot be evaluated on.");
    facts[concat("the tokens of the set ", name)] = concat(std::hex, dataset.fingerprint());
  }
  world.require_agreement(facts);
}

std::string Validation::fingerprint() const {
  const auto& [name, dataset] = sets_.front();
  return concat(std::hex, derive(dataset.fingerprint(), ranked_by_ ? name + " by its objective" : name));
}

std::vector<Validation::Score> Validation::score(Engine& engine) const {
  std::vector<Score> scores;
  scores.reserve(sets_.size());
  for (const auto& [name, dataset] : sets_) scores.push_back({name, measure_loss(dataset, engine)});
  return scores;
}

double Validation::rank(Score& first, Engine& engine) const {
  if (!ranked_by_) return first.result.loss();
  return first.objective.emplace(measure_objective(sets_.front().second, ranked_by_->language, engine));
}

}  // namespace gloam
