#include "optim/optimizer.h"

#include <map>

#include "device/gpu.h"
#include "optim/offloaded_state.h"

namespace gloam {
namespace {

bool takes_muon(const OptimizerSettings& settings, const Parameter& parameter) {
  return settings.algorithm == Algorithm::kMuon && parameter.is_layer_matrix;
}

std::vector<Parameter*> select(const std::vector<Parameter*>& all, const OptimizerSettings& settings, bool for_muon) {
  std::vector<Parameter*> parameters = as_stacked(all);
  std::erase_if(parameters, [&](const Parameter* parameter) { return takes_muon(settings, *parameter) != for_muon; });
  return parameters;
}

}  // namespace

std::vector<std::string> state_names(const OptimizerSettings& settings, const Parameter& parameter) {
  if (settings.algorithm == Algorithm::kSgd) return {};
  if (takes_muon(settings, parameter)) return {"momentum"};
  return {"exp_avg", "exp_avg_sq"};
}

Optimizer::Optimizer(const OptimizerSettings& settings, const std::vector<Parameter*>& parameters, const Mesh& mesh,
                     bool offloads_state)
    : settings_(settings),
      offloads_state_(offloads_state),
      muon_(select(parameters, settings, /*for_muon=*/true), settings.muon_split, settings.muon_momentum, mesh) {
  form_batches(select(parameters, settings, /*for_muon=*/false));
  for (const Parameter* parameter : as_stacked(parameters)) {
    Tensors& state = states_[parameter];
    state.resize(state_names(settings, *parameter).size());
    const at::TensorOptions options =
        offloads_state_ ? at::dtype(at::kFloat).pinned_memory(compute_device().is_cuda()) : parameter->shard.options();
    for (Tensor& kind : state) kind = at::zeros(parameter->shard.sizes(), options);
  }
}

void Optimizer::form_batches(const std::vector<Parameter*>& parameters) {
  const int64_t most = offloads_state_ ? kElementsPerVisit : INT64_MAX;
  for (const bool decays : {false, true}) {
    int64_t room = 0;
    for (const Parameter* parameter : parameters) {
      const Tensor& shard = parameter->shard;
      if (shard.numel() == 0 || (parameter->shape.size() >= 2) != decays) continue;
      const int64_t row_size = shard.numel() / shard.size(0);
      for (const Range rows : pieces({0, shard.size(0)}, std::clamp<int64_t>(most / row_size, 1, shard.size(0)))) {
        if (rows.size() * row_size > room) {
          batches_.push_back({decays ? settings_.weight_decay : 0, {}});
          room = most;
        }
        batches_.back().parts.emplace_back(parameter, rows);
        room -= rows.size() * row_size;
      }
    }
  }
}

Tensor Optimizer::state(const Parameter& parameter, size_t kind) const {
  if (parameter.stack != nullptr) return parameter.part_of(states_.at(parameter.stack).at(kind));
  const auto found = states_.find(&parameter);
  return found == states_.end() ? Tensor() : found->second.at(kind);
}

void Optimizer::set_missed_updates(const Parameter& parameter, int64_t count) {
  missed_updates_[parameter.stack != nullptr ? parameter.stack : &parameter] = count;
}

void Optimizer::step(const ops::Backend& backend, int64_t update, double rate, double clip) {
  muon_.step(
      backend, [&](const Parameter& parameter) { return state(parameter, 0); }, rate, settings_.weight_decay, clip);
  const Tensor count = at::scalar_tensor(update, at::device(compute_device()).dtype(at::kFloat));
  std::map<int64_t, Tensor> count_without{{0, count}};
  for (const Batch& batch : batches_) {
    Tensors weights;
    Tensors gradients;
    Tensors counts;
    for (const auto& [parameter, rows] : batch.parts) {
      const int64_t missed = missed_updates_[parameter];
      if (!count_without.contains(missed)) count_without[missed] = count - missed;
      counts.push_back(count_without[missed]);
      weights.push_back(rows_of(parameter->shard, rows));
      gradients.push_back(rows_of(parameter->gradient, rows).contiguous());
    }
    if (settings_.algorithm != Algorithm::kSgd) {
      step_adamw(batch, weights, gradients, counts, rate, clip);
      continue;
    }
    if (batch.decay > 0) at::_foreach_mul_(weights, 1 - rate * batch.decay);
    at::_foreach_add_(weights, gradients, -rate * clip);
  }
  if (offloads_state_) std::ignore = count.cpu();  // waits for the state to arrive, which a checkpoint may read
}

void Optimizer::step_adamw(const Batch& batch, const Tensors& weights, const Tensors& gradients, const Tensors& counts,
                           double rate, double clip) const {
  const Tensor& count = counts.front();
  std::array<Tensors, 2> states;
  std::array<Tensors, 2> moments;
  for (const size_t kind : {0, 1}) {
    for (const auto& [parameter, rows] : batch.parts) {
      states.at(kind).push_back(rows_of(state(*parameter, kind), rows));
      moments.at(kind).push_back(fetch_state(states.at(kind).back(), count.device()));
    }
  }
  const std::optional<Tensor> divisor = clip == 1 ? std::nullopt : std::optional(at::full_like(count, 1 / clip));
  at::_fused_adamw_(weights, gradients, moments[0], moments[1], {}, counts, rate, settings_.beta1, settings_.beta2,
                    batch.decay, settings_.epsilon, /*amsgrad=*/false,
                    /*maximize=*/false, divisor);
  for (const size_t kind : {0, 1}) {
    for (size_t index = 0; index < weights.size(); ++index) {
      store_state(states.at(kind)[index], moments.at(kind)[index]);
    }
  }
}

// One float32 sum over a whole matrix loses digits, so a CPU sums row by row, and a GPU in float64.
double gradient_norm(const std::vector<Parameter*>& parameters, const Group& all_ranks) {
  Tensors gradients;
  for (const Parameter* parameter : as_stacked(parameters)) {
    if (parameter->placement.owns_shard() && parameter->gradient.numel() > 0) gradients.push_back(parameter->gradient);
  }
  const Tensor squares = at::zeros({}, at::kDouble);
  if (compute_device().is_cpu()) {
    for (const Tensor& gradient : gradients) {
      squares.add_(at::linalg_vector_norm(gradient, 2, Shape{-1}).to(at::kDouble).square_().sum());
    }
  } else if (!gradients.empty()) {
    squares.add_(at::stack(at::_foreach_norm(gradients, 2, at::kDouble)).cpu().square_().sum());
  }
  return std::sqrt(all_ranks.all_reduce(squares).item<double>());
}

double clip_factor(double norm, double most) { return most > 0 ? std::min(1.0, most / (norm + 1e-6)) : 1; }

}  // namespace gloam
