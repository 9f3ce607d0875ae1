#include "tasks/validation.h"

#include "base/random.h"

namespace gloam {
namespace {

// Indexers do not count. They learn to imitate attention, and in a dense warm-up the language loss does not see them.
bool trains_the_language_model(const Model& model) {
  return std::ranges::any_of(model.registry().parameters, [&](const Parameter& parameter) {
    return parameter.changes() && parameter.role != Role::kIndexer && !model.is_in_mtp_block(parameter);
  });
}

}  // namespace

Validation::Validation(const DataSettings& settings, const Objective& objective, Job& job, World& world) {
  if (!trains_the_language_model(job.model())) ranked_by_ = objective;
  if (settings.held_out_share > 0) sets_.emplace_back("held-out", job.dataset().held_out());
  TextWorker worker;
  const int64_t vocabulary = job.model().config().size("vocab_size");
  for (const NamedSource& set : settings.eval_sets) {
    world.machine_leaders_first([&] {
      sets_.emplace_back(set.name,
                         Dataset(settings.applied_to(set.source), job.loaded().folders().text, vocabulary, worker));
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

std::vector<Validation::Score> Validation::score(Stepper& stepper, const Mesh& mesh, int64_t pass_tokens) const {
  std::vector<Score> scores;
  scores.reserve(sets_.size());
  for (const auto& [name, dataset] : sets_) scores.push_back({name, measure_loss(dataset, stepper, mesh, pass_tokens)});
  return scores;
}

double Validation::rank(Score& first, Stepper& stepper, const Mesh& mesh, int64_t pass_tokens) const {
  if (!ranked_by_) return first.result.loss();
  return first.objective.emplace(measure_objective(sets_.front().second, *ranked_by_, stepper, mesh, pass_tokens));
}

}  // namespace gloam
