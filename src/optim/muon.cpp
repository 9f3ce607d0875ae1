#include "optim/muon.h"

#include <map>

#include "optim/offloaded_state.h"

namespace gloam {
namespace {

constexpr int kNewtonSchulzSteps = 5;
constexpr double kLinear = 3.4445;
constexpr double kCubic = -4.7750;
constexpr double kQuintic = 2.0315;
constexpr double kNormEpsilon = 1e-7;
constexpr double kUpdateRms = 0.2;

// What a rank takes on in one round, unless a single tensor is larger. It bounds the temporaries.
constexpr int64_t kElementsPerRound = int64_t{1} << 26U;

int64_t elements(const Box& box) { return c10::multiply_integers(box.shape()); }

Tensor joined(const Tensors& parts, const at::TensorOptions& options) {
  return parts.empty() ? at::empty({0}, options) : at::cat(parts);
}

// Reads boxes off a flat tensor, one after another.
class Unpacker {
 public:
  explicit Unpacker(Tensor flat) : flat_(std::move(flat)) {}

  Tensor next(const Box& box) {
    const int64_t start = std::exchange(offset_, offset_ + elements(box));
    return rows_of(flat_, {start, offset_}).view(box.shape());
  }

 private:
  Tensor flat_;
  int64_t offset_ = 0;
};

}  // namespace

Tensor orthogonalise(const ops::Backend& backend, const Tensor& matrices) {
  const bool tall = matrices.size(1) > matrices.size(2);  // the Gram matrix is taken on the shorter side
  // Row by row, because one float32 sum over a whole matrix loses digits.
  const Tensor row_norms = at::linalg_vector_norm(matrices, 2, Shape{2}, /*keepdim=*/true);
  const Tensor norms = at::linalg_vector_norm(row_norms, 2, Shape{1}, /*keepdim=*/true);
  Tensor x = (tall ? matrices.mT() : matrices) / (norms + kNormEpsilon);
  if (backend.uses_gpu_kernel(x)) x = x.to(at::kBFloat16);
  for (int step = 0; step < kNewtonSchulzSteps; ++step) {
    const Tensor gram = x.bmm(x.mT());
    x = at::baddbmm(x, at::baddbmm(gram, gram, gram, kCubic, kQuintic), x, kLinear);
  }
  const double scale = kUpdateRms * std::sqrt(x.size(2));
  return (tall ? x.mT() : x).contiguous().to(at::kFloat).mul_(scale);
}

Muon::Muon(const std::vector<Parameter*>& parameters, bool split, double momentum, const Mesh& mesh)
    : split_(split), momentum_(momentum) {
  std::vector<const Parameter*> routed;
  std::vector<const Parameter*> others;
  for (const Parameter* parameter : parameters) (parameter->routed ? routed : others).push_back(parameter);
  add_rounds(std::move(others), mesh.stage);
  add_rounds(std::move(routed), mesh.expert_replicas);
}

// Each new task has this rank's shard alone. A stack is cut so that every rank gets a part, and none too large a one.
void Muon::add_tasks(const Parameter& parameter, int64_t ranks, std::vector<Task>& tasks) {
  const int64_t members = std::max<int64_t>(std::ssize(parameter.members), 1);
  const int64_t fitting = kElementsPerRound / (c10::multiply_integers(parameter.shape) / members);
  const Box shard = parameter.placement.shard();
  for (const Range some : pieces({0, members}, std::clamp<int64_t>(fitting, 1, ceil_div(members, ranks)))) {
    const Range rows = some.scaled(parameter.shape[0] / members);
    const Range own = shard.ranges[0].overlap(rows);
    const auto counted_from = [&](int64_t first) { return own.empty() ? Range() : own.shifted(-first); };
    tasks.push_back({.parameter = &parameter,
                     .shape = {rows.size(), parameter.shape[1]},
                     .own_rows = counted_from(shard.ranges[0].begin),
                     .shards = {{{counted_from(rows.begin), shard.ranges[1]}}}});
  }
}

// Tensors of one shape are dealt out in turn, so every rank gets the same work, and as batches.
void Muon::add_rounds(std::vector<const Parameter*> parameters, const Group& ranks) {
  if (parameters.empty()) return;
  std::ranges::stable_sort(parameters, {}, &Parameter::shape);
  std::vector<Task> tasks;
  for (const Parameter* parameter : parameters) add_tasks(*parameter, ranks.size(), tasks);
  constexpr int64_t kFacts = 5;
  std::vector<int64_t> own;
  for (Task& task : tasks) {
    for (const Range range : task.shards.front().ranges) own.insert(own.end(), {range.begin, range.end});
    own.push_back(task.parameter->placement.owns_shard() ? 1 : 0);
    task.shards.clear();
  }
  const std::vector<int64_t> all =
      to_vector(ranks.all_gather(index_tensor(own), Counts(ranks.size(), std::ssize(own))));

  int64_t taken = 0;  // by each rank in the newest round
  for (int64_t index = 0; index < std::ssize(tasks); ++index) {
    Task& task = tasks[index];
    task.worker = index % ranks.size();
    for (int64_t rank = 0; rank < ranks.size(); ++rank) {
      const auto facts = std::span(all).subspan(rank * own.size() + index * kFacts, kFacts);
      task.shards.push_back({{{facts[0], facts[1]}, {facts[2], facts[3]}}});
      task.sends.push_back(facts[4] != 0);
    }
    if (task.worker == 0) {
      const int64_t size = c10::multiply_integers(task.shape);
      if (index == 0 || taken + size > kElementsPerRound) {
        rounds_.push_back({&ranks, {}});
        taken = 0;
      }
      taken += size;
    }
    rounds_.back().tasks.push_back(std::move(task));
  }
}

void Muon::step(const ops::Backend& backend, const std::function<Tensor(const Parameter&)>& momentum_of, double rate,
                double decay, double clip) const {
  for (const Round& round : rounds_) {
    Tensors weights;
    Tensors gradients;
    Tensors states;
    Tensors momenta;
    for (const Task& task : round.tasks) {
      weights.push_back(rows_of(task.parameter->shard, task.own_rows));
      gradients.push_back(rows_of(task.parameter->gradient, task.own_rows));
      states.push_back(rows_of(momentum_of(*task.parameter), task.own_rows));
      momenta.push_back(fetch_state(states.back(), weights.back().device()));
    }
    Tensors directions = at::_foreach_mul(gradients, clip);
    at::_foreach_mul_(momenta, momentum_);
    at::_foreach_add_(momenta, directions);
    at::_foreach_add_(directions, momenta, momentum_);
    for (size_t index = 0; index < states.size(); ++index) {
      store_state(states[index], std::exchange(momenta[index], {}));
    }

    if (round.ranks->alone()) {
      directions = orthogonalise_in_batches(backend, round, directions);
    } else {
      directions = hand_back(round, orthogonalise_in_batches(backend, round, collect(round, directions)));
    }
    at::_foreach_mul_(weights, 1 - rate * decay);
    at::_foreach_add_(weights, directions, -rate);
  }
}

Tensors Muon::collect(const Round& round, const Tensors& shards) {
  const Group& ranks = *round.ranks;
  Tensors outgoing;
  Counts sent(ranks.size());
  Counts received(ranks.size());
  for (int64_t peer = 0; peer < ranks.size(); ++peer) {
    for (size_t index = 0; index < shards.size(); ++index) {
      const Task& task = round.tasks[index];
      if (task.worker == ranks.rank() && task.sends[peer]) received[peer] += elements(task.shards[peer]);
      if (task.worker != peer || !task.sends[ranks.rank()]) continue;
      outgoing.push_back(shards[index].flatten());
      sent[peer] += shards[index].numel();
    }
  }
  Unpacker incoming(ranks.all_to_all(joined(outgoing, shards.front().options()), sent, received));
  Tensors wholes(shards.size());
  for (int64_t peer = 0; peer < ranks.size(); ++peer) {
    for (size_t index = 0; index < shards.size(); ++index) {
      const Task& task = round.tasks[index];
      if (task.worker != ranks.rank() || !task.sends[peer]) continue;
      if (!wholes[index].defined()) wholes[index] = at::empty(task.shape, shards[index].options());
      task.shards[peer].cut(wholes[index]).values.copy_(incoming.next(task.shards[peer]));
    }
  }
  return wholes;
}

// In place. Matrices of one shape, be they experts or heads, go through the matmuls together.
Tensors Muon::orthogonalise_in_batches(const ops::Backend& backend, const Round& round, const Tensors& wholes) const {
  std::map<Shape, Tensors> batches;  // by the matrices' shape, as views of [matrices, rows, columns]
  for (size_t index = 0; index < wholes.size(); ++index) {
    if (!wholes[index].defined()) continue;
    const Parameter& parameter = *round.tasks[index].parameter;
    const int64_t height = (parameter.members.empty() ? parameter : *parameter.members.front()).shape[0];
    const Shape heights = split_ && !parameter.head_matrices.empty() ? parameter.head_matrices : Shape{height};
    for (const Tensor& view :
         wholes[index].unflatten(0, {-1, c10::sum_integers(heights)}).split_with_sizes(heights, 1)) {
      batches[view.sizes().slice(1).vec()].push_back(view);
    }
  }
  for (const auto& [shape, views] : batches) {
    Shape counts;
    for (const Tensor& view : views) counts.push_back(view.size(0));
    at::_foreach_copy_(views, orthogonalise(backend, at::cat(views)).split_with_sizes(counts));
  }
  return wholes;
}

Tensors Muon::hand_back(const Round& round, const Tensors& wholes) {
  const Group& ranks = *round.ranks;
  Tensors outgoing;
  Counts sent(ranks.size());
  Counts received(ranks.size());
  for (int64_t peer = 0; peer < ranks.size(); ++peer) {
    for (size_t index = 0; index < wholes.size(); ++index) {
      const Task& task = round.tasks[index];
      if (task.worker == peer) received[peer] += elements(task.shards[ranks.rank()]);
      if (task.worker != ranks.rank()) continue;
      outgoing.push_back(task.shards[peer].cut(wholes[index]).values.flatten());
      sent[peer] += outgoing.back().numel();
    }
  }
  const at::TensorOptions options = round.tasks.front().parameter->gradient.options();
  Unpacker incoming(ranks.all_to_all(joined(outgoing, options), sent, received));
  Tensors shards(wholes.size());
  for (int64_t peer = 0; peer < ranks.size(); ++peer) {
    for (size_t index = 0; index < wholes.size(); ++index) {
      const Task& task = round.tasks[index];
      if (task.worker == peer) shards[index] = incoming.next(task.shards[ranks.rank()]);
    }
  }
  return shards;
}

}  // namespace gloam
