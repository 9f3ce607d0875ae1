#include "train/validation.h"

#include "base/random.h"

namespace gloam {

Validation::Validation(const DataSettings& settings, Job& job, World& world) {
  if (settings.held_out_share > 0) sets_.emplace_back("held-out", job.dataset().held_out());
  TextWorker worker;
  const int64_t vocabulary = job.model().config().size("vocab_size");
  for (const NamedSource& set : settings.eval_sets) {
    world.machine_leaders_first([&] {
      sets_.emplace_back(set.name,
                         Dataset(settings.applied_to(set.source), job.loaded().folders().model, vocabulary, worker));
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
  return concat(std::hex, derive(dataset.fingerprint(), name));
}

std::vector<Validation::Score> Validation::score(Stepper& stepper, const Mesh& mesh, int64_t pass_tokens) const {
  std::vector<Score> scores;
  scores.reserve(sets_.size());
  for (const auto& [name, dataset] : sets_) scores.push_back({name, measure_loss(dataset, stepper, mesh, pass_tokens)});
  return scores;
}

}  // namespace gloam
