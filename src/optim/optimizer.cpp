#include "optim/optimizer.h"

#include "device/gpu.h"
#include "optim/offloaded_state.h"

namespace gloam {
namespace {

constexpr int64_t kElementsPerBatch = int64_t{1} << 25U;  // whose two moments take 256 MiB

bool takes_muon(const OptimizerSettings& settings, const Parameter& parameter) {
  return settings.algorithm == Algorithm::kMuon && parameter.is_layer_matrix;
}

std::vector<Parameter*> select(std::vector<Parameter*> parameters, const OptimizerSettings& settings, bool for_muon) {
  std::erase_if(parameters, [&](const Parameter* parameter) { return takes_muon(settings, *parameter) != for_muon; });
  return parameters;
}

// Those of a batch either all take weight decay, or none does.
std::vector<std::vector<const Parameter*>> in_batches(const std::vector<Parameter*>& parameters) {
  std::vector<std::vector<const Parameter*>> batches;
  for (const bool decays : {false, true}) {
    int64_t room = 0;
    for (const Parameter* parameter : parameters) {
      const int64_t size = parameter->shard.numel();
      if (size == 0 || (parameter->shape.size() >= 2) != decays) continue;
      if (size > room) {
        batches.emplace_back();
        room = kElementsPerBatch;
      }
      batches.back().push_back(parameter);
      room -= size;
    }
  }
  return batches;
}

}  // namespace

std::vector<std::string> state_names(const OptimizerSettings& settings, const Parameter& parameter) {
  if (settings.algorithm == Algorithm::kSgd) return {};
  if (takes_muon(settings, parameter)) return {"momentum"};
  return {"exp_avg", "exp_avg_sq"};
}

Optimizer::Optimizer(const OptimizerSettings& settings, const std::vector<Parameter*>& parameters, const Mesh& mesh)
    : settings_(settings),
      batches_(in_batches(select(parameters, settings, /*for_muon=*/false))),
      muon_(select(parameters, settings, /*for_muon=*/true), settings.muon_split, mesh) {
  for (const Parameter* parameter : parameters) {
    Tensors& state = states_[parameter];
    state.resize(state_names(settings, *parameter).size());
    const at::TensorOptions options = settings.offload_state
                                          ? at::dtype(at::kFloat).pinned_memory(compute_device().is_cuda())
                                          : parameter->shard.options();
    for (Tensor& kind : state) kind = at::zeros(parameter->shard.sizes(), options);
  }
}

Tensor Optimizer::state(const Parameter& parameter, size_t kind) const {
  const auto found = states_.find(&parameter);
  return found == states_.end() ? Tensor() : found->second.at(kind);
}

void Optimizer::step(int64_t update, double rate, double clip) {
  muon_.step([&](const Parameter& parameter) { return state(parameter, 0); }, rate, settings_.weight_decay, clip);
  const Tensor count = at::scalar_tensor(update, at::device(compute_device()).dtype(at::kFloat));
  for (const std::vector<const Parameter*>& batch : batches_) {
    if (settings_.algorithm != Algorithm::kSgd) {
      step_adamw(batch, count, rate, clip);
      continue;
    }
    for (const Parameter* parameter : batch) {
      if (decay_of(*parameter) > 0) parameter->shard.mul_(1 - rate * decay_of(*parameter));
      parameter->shard.add_(parameter->gradient, -rate * clip);
    }
  }
  if (settings_.offload_state) std::ignore = count.cpu();  // waits for the state to arrive, which a checkpoint may read
}

void Optimizer::step_adamw(const std::vector<const Parameter*>& batch, const Tensor& count, double rate,
                           double clip) const {
  Tensors weights;
  Tensors gradients;
  std::array<Tensors, 2> moments;
  for (const Parameter* parameter : batch) {
    weights.push_back(parameter->shard);
    gradients.push_back(parameter->gradient.contiguous());
    for (const size_t kind : {0, 1}) moments.at(kind).push_back(fetch_state(state(*parameter, kind), count.device()));
  }
  const std::optional<Tensor> divisor = clip == 1 ? std::nullopt : std::optional(at::full_like(count, 1 / clip));
  at::_fused_adamw_(weights, gradients, moments[0], moments[1], {}, Tensors(batch.size(), count), rate, settings_.beta1,
                    settings_.beta2, decay_of(*batch.front()), settings_.epsilon, /*amsgrad=*/false, /*maximize=*/false,
                    divisor);
  for (size_t index = 0; index < batch.size(); ++index) {
    for (const size_t kind : {0, 1}) store_state(state(*batch[index], kind), moments.at(kind)[index]);
  }
}

double gradient_norm(const std::vector<Parameter*>& parameters, const Group& all_ranks) {
  const Tensor squares = at::zeros({}, at::device(compute_device()).dtype(at::kDouble));
  for (const Parameter* parameter : parameters) {
    if (!parameter->placement.owns_shard()) continue;
    // Row by row, because one float32 sum over a whole matrix loses digits.
    squares.add_(at::linalg_vector_norm(parameter->gradient, 2, Shape{-1}).to(at::kDouble).square_().sum());
  }
  return std::sqrt(all_ranks.all_reduce(squares.cpu()).item<double>());
}

double clip_factor(double norm, double most) { return most > 0 ? std::min(1.0, most / (norm + 1e-6)) : 1; }

}  // namespace gloam
