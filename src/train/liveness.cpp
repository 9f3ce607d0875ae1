#include "train/liveness.h"

namespace gloam {
namespace {

constexpr int64_t kWatchedSteps = 3;
enum Evidence : uint8_t { kReached, kDue };

bool any_nonzero(const Tensor& values) {
  return values.numel() > 0 && (values.max().item<float>() > 0 || values.min().item<float>() < 0);
}

// A first token attends to itself alone, so what it predicts teaches queries and keys nothing.
bool exercises_attention(const Batch& batch) {
  return std::ranges::any_of(batch.samples(), [](const Sample& sample) {
    return sample.size() > 2 && sample.labelled() > sample.first(2).labelled();
  });
}

std::string name_of_bank(const std::string& name) {
  const size_t start = name.find("experts.");
  return name.substr(0, start) + kind_of(name.substr(start));
}

}  // namespace

Liveness::Liveness(const Model& model) : ranks_(&model.mesh().all) {
  const std::deque<Parameter>& parameters = model.registry().parameters;
  std::map<std::string, size_t> banks;
  for (size_t index = 0; index < parameters.size(); ++index) {
    const Parameter& parameter = parameters[index];
    if (!parameter.trainable) continue;
    const Parameter* partner = parameter.name.ends_with(".lora_A.weight") ? &parameters[index + 1] : nullptr;
    if (parameter.routed) {
      const auto [bank, is_new] = banks.emplace(name_of_bank(parameter.name), subjects_.size());
      if (is_new) subjects_.push_back({bank->first, {}, nullptr, partner});
      subjects_[bank->second].parameters.push_back(&parameter);
    } else if (parameter.bands.parts.empty()) {
      subjects_.push_back({parameter.name, {&parameter}, nullptr, partner});
    }
    for (const Bands::Band& band : parameter.bands.parts) {
      subjects_.push_back({concat("the ", band.name, " of ", parameter.name), {&parameter}, &band, nullptr});
    }
  }
  evidence_ = at::zeros({std::ssize(subjects_), 2}, at::kInt);
}

void Liveness::observe(const Batch& batch, bool last_step) {
  if (steps_ == kWatchedSteps || !exercises_attention(batch)) return;
  auto evidence = evidence_.accessor<int32_t, 2>();
  for (int64_t index = 0; index < std::ssize(subjects_); ++index) {
    const Subject& subject = subjects_[index];
    const auto reached = [&](const Parameter* parameter) {
      if (!parameter->placement.held) return false;
      if (subject.band == nullptr) return any_nonzero(parameter->shard_gradient());
      return any_nonzero(band_rows(parameter->gradient, parameter->placement.shard().ranges[0].begin,
                                   parameter->bands.block, subject.band->rows));
    };
    if (evidence[index][kReached] == 0 && std::ranges::any_of(subject.parameters, reached)) {
      evidence[index][kReached] = 1;
    }
    if (subject.partner == nullptr || (subject.partner->placement.held && any_nonzero(subject.partner->shard))) {
      evidence[index][kDue] = 1;
    }
  }
  ++steps_;
  if (steps_ == kWatchedSteps || (last_step && steps_ > 1)) judge();
}

void Liveness::judge() const {
  const Tensor evidence = ranks_->all_reduce(evidence_, Reduction::kMax);
  std::vector<std::string> dead;
  for (const int64_t index : to_vector((evidence.select(1, kDue) > evidence.select(1, kReached)).nonzero())) {
    dead.push_back(subjects_[index].name);
  }
  require(dead.empty(), "no gradient reached ", list_some(dead), " in the first ", steps_,
          " steps, so training would leave that as it is. Look for a weight of zeros beside it, or leave it out of "
          "--target-modules. `gloam verify` with the same options shows every gradient.");
}

}  // namespace gloam
