#include "tasks/liveness.h"

#include "parallel/world.h"
#include "tasks/coverage.h"

namespace gloam {
namespace {

constexpr int64_t kWatchedSteps = 3;
enum Evidence : uint8_t { kReached, kDue };

bool any_nonzero(const Tensor& values) {
  return values.numel() > 0 && (values.max().item<float>() > 0 || values.min().item<float>() < 0);
}

// An expert's B must also have had a token in this step: those that had one before may all be idle now.
bool passes_gradient_on(const Parameter* b) {
  return b->placement.held && any_nonzero(b->shard) &&
         (!b->routed || !b->trainable || any_nonzero(b->shard_gradient()));
}

}  // namespace

Liveness::Liveness(const Model& model) : model_(&model) {
  std::map<std::string, size_t> by_name;
  for (const Parameter& parameter : model.registry().parameters) {
    if (!parameter.trainable) continue;
    for (const Bands::Band& band : parameter.bands.parts) {
      subjects_.push_back({concat("the ", band.name, " of ", parameter.name), {&parameter}, {}, &band});
    }
    if (!parameter.bands.parts.empty()) continue;
    const auto [entry, is_new] = by_name.emplace(parameter.routed ? parameter.bank : parameter.name, subjects_.size());
    if (is_new) subjects_.push_back({entry->first, {}, {}});
    Subject& subject = subjects_[entry->second];
    subject.parameters.push_back(&parameter);
    if (parameter.partner != nullptr) subject.partners.push_back(parameter.partner);
  }
  evidence_ = at::zeros({std::ssize(subjects_), 2}, at::kInt);
}

void Liveness::observe(const Batch& batch, bool last_step) {
  if (std::ranges::all_of(subjects_, [](const Subject& subject) { return subject.steps == kWatchedSteps; })) return;
  const Coverage coverage(*model_, batch);
  std::vector<int64_t> ripe;
  for (int64_t index = 0; index < std::ssize(subjects_); ++index) {
    const Subject& subject = subjects_[index];
    if (subject.steps == kWatchedSteps) continue;
    if (coverage.surely_exercises(*subject.parameters.front())) watch(index);
    if (subject.steps == kWatchedSteps || (last_step && subject.steps > 1)) ripe.push_back(index);
  }
  if (!ripe.empty()) judge(ripe);
}

void Liveness::watch(int64_t index) {
  Subject& subject = subjects_[index];
  const auto reached = [&](const Parameter* parameter) {
    if (!parameter->placement.held) return false;
    if (subject.band == nullptr) return any_nonzero(parameter->shard_gradient());
    return any_nonzero(band_rows(parameter->gradient, parameter->placement.shard().ranges[0].begin,
                                 parameter->bands.block, subject.band->rows));
  };
  auto evidence = evidence_.accessor<int32_t, 2>();
  if (evidence[index][kReached] == 0 && std::ranges::any_of(subject.parameters, reached)) evidence[index][kReached] = 1;
  if (subject.partners.empty() || std::ranges::any_of(subject.partners, passes_gradient_on)) evidence[index][kDue] = 1;
  ++subject.steps;
}

void Liveness::judge(const std::vector<int64_t>& indices) const {
  const Tensor gathered = model_->mesh().all.all_reduce(evidence_, Reduction::kMax);
  const auto evidence = gathered.accessor<int32_t, 2>();
  std::vector<std::string> dead;
  for (const int64_t index : indices) {
    if (evidence[index][kDue] > evidence[index][kReached]) dead.push_back(subjects_[index].name);
  }
  require<SharedError>(
      dead.empty(), "no gradient reached ", list_some(dead),
      " in the first steps, so training would leave that as it is. Look for a weight of zeros beside it, or leave it "
      "out with --freeze or --target-modules. `gloam verify` with the same options shows every gradient.");
}

}  // namespace gloam
