#include "optim/optimizer.h"

namespace gloam {

Optimizer::Optimizer(const OptimizerSettings& settings, std::vector<Parameter*> parameters)
    : settings_(settings), parameters_(std::move(parameters)) {
  for (const Parameter* parameter : parameters_) {
    Tensors& state = states_[parameter];
    while (state.size() < state_names().size()) state.push_back(at::zeros_like(parameter->shard));
  }
}

std::vector<std::string> Optimizer::state_names() const {
  if (settings_.algorithm == Algorithm::kSgd) return {};
  return {"exp_avg", "exp_avg_sq"};
}

Tensor Optimizer::state(const Parameter& parameter, size_t kind) const {
  const auto found = states_.find(&parameter);
  return found == states_.end() ? Tensor() : found->second.at(kind);
}

void Optimizer::step(int64_t update, double rate, double clip) {
  const Tensor count = at::scalar_tensor(update, at::kFloat);
  const std::optional<Tensor> divisor =
      clip == 1 ? std::nullopt : std::optional(at::scalar_tensor(1 / clip, at::kFloat));
  for (const Parameter* parameter : parameters_) {
    const Tensor& weight = parameter->shard;
    if (weight.numel() == 0) continue;
    const double decay = weight.dim() >= 2 ? settings_.weight_decay : 0;
    if (settings_.algorithm == Algorithm::kSgd) {
      if (decay > 0) weight.mul_(1 - rate * decay);
      weight.add_(parameter->gradient, -rate * clip);
    } else {
      const Tensors& moments = states_.at(parameter);
      at::_fused_adamw_(weight, parameter->gradient.contiguous(), moments[0], moments[1], {}, count, rate,
                        settings_.beta1, settings_.beta2, decay, settings_.epsilon, /*amsgrad=*/false,
                        /*maximize=*/false, divisor);
    }
  }
}

double gradient_norm(const std::vector<Parameter*>& parameters, const Group& all_ranks) {
  const Tensor squares = at::zeros({}, at::kDouble);
  for (const Parameter* parameter : parameters) {
    if (!parameter->placement.owns_shard()) continue;
    // Row by row, because one float32 sum over a whole matrix loses digits.
    squares.add_(at::linalg_vector_norm(parameter->gradient, 2, Shape{-1}).to(at::kDouble).square_().sum());
  }
  return std::sqrt(all_ranks.all_reduce(squares).item<double>());
}

double clip_factor(double norm, double most) { return most > 0 ? std::min(1.0, most / (norm + 1e-6)) : 1; }

}  // namespace gloam
