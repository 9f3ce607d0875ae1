#include "model/bank.h"

#include "ops/linear.h"

namespace gloam {
namespace {

// Either may be absent.
bool are_alike(const Parameter* one, const Parameter* other) {
  if (one == nullptr || other == nullptr) return one == other;
  const std::vector<Tensor Stored::*> sides = one->working.side_tensors();
  const auto has_one_type = [&](auto side) { return (one->working.*side).dtype() == (other->working.*side).dtype(); };
  return sides == other->working.side_tensors() && std::ranges::all_of(sides, has_one_type) &&
         one->shape == other->shape && one->trainable == other->trainable && one->offloaded == other->offloaded &&
         one->shard.scalar_type() == other->shard.scalar_type() && one->working.encoding == other->working.encoding;
}

// As bytes, since not every device joins tensors of codes.
template <typename Part>
Tensor joined(const std::vector<Parameter*>& members, const Part& part) {
  const Tensor& first = part(*members.front());
  Tensors bytes;
  for (const Parameter* member : members) {
    const Tensor rows = part(*member).detach();  // `contiguous` would leave the stride of a single column as it is
    bytes.push_back(
        (rows.stride(-1) == 1 ? rows.contiguous() : rows.clone(at::MemoryFormat::Contiguous)).view(at::kByte));
  }
  return at::cat(bytes).view(first.scalar_type());
}

// The stack is placed as its members are together: see parallel/placement.h.
void gather_into(Parameter& stack, const std::vector<Parameter*>& members) {
  stack.name = stack.bank;
  stack.shape[0] *= std::ssize(members);
  stack.placement.slice = Box::whole(stack.shape);
  stack.placement.stack_size = 1;
  stack.members = members;
  stack.working.extent[0] *= std::ssize(members);
  for (const auto side : stack.working.side_tensors()) {
    const bool stays_on_host = stack.offloaded && std::ranges::count(stack.working.bulk_tensors(), side) > 0;
    stack.working.*side = stays_on_host
                              ? at::empty_like(stack.working.*side)
                              : joined(members, [side](const Parameter& member) { return member.working.*side; });
  }
  const bool is_whole = !stack.offloaded && stack.placement.sharding != Sharding::kWeights;
  if (is_whole) {
    stack.working.values = joined(members, [](const Parameter& member) { return member.working.values; });
    stack.shard = stack.working.values.detach();
    if (!stack.working.has_nibbles()) stack.shard = rows_of(stack.shard, stack.placement.shard_rows());
  } else {
    stack.working.values = at::empty({0}, stack.working.values.options());
    stack.shard = stack.offloaded ? Tensor() : joined(members, [](const Parameter& member) { return member.shard; });
  }
  for (Parameter* member : members) {
    const int64_t place = member->placement.place_in_stack;
    member->stack = &stack;
    member->working = is_whole ? Stored(stack.working.values.detach()).member(place, std::ssize(members)).values
                               : member->working.values.detach();
    if (stack.offloaded) continue;
    member->shard = is_whole && stack.working.has_nibbles() ? member->working.values : member->part_of(stack.shard);
  }
  if (stack.trainable) stack.working.values.requires_grad_();
}

}  // namespace

bool Bank::stack(std::deque<Parameter>& stacks) const {
  if (members_.empty()) return true;
  const Projection& first = *members_.front();
  const auto is_like_first = [&](const Projection* member) {
    return are_alike(member->weight_, first.weight_) && are_alike(member->a_, first.a_) &&
           are_alike(member->b_, first.b_) && member->scale_ == first.scale_;
  };
  if (!std::ranges::all_of(members_, is_like_first)) return false;
  for (const auto matrix : {&Projection::weight_, &Projection::a_, &Projection::b_}) {
    if (first.*matrix == nullptr) continue;
    std::vector<Parameter*> parameters;
    parameters.reserve(members_.size());
    for (const Projection* member : members_) parameters.push_back(member->*matrix);
    gather_into(stacks.emplace_back(*parameters.front()), parameters);
  }
  return true;
}

ops::Weight Bank::stacked_weight(const std::vector<int64_t>& counts) const {
  const Projection& first = *members_.front();
  const Parameter& base = *first.weight_->stack;
  if (base.demand) base.demand(counts);
  if (!first.adapted()) return {base.working};
  const Tensor& a = first.a_->stack->working.values;
  return {base.working, first.a_->unit_columns ? with_unit_columns(a.unflatten(0, {size(), -1})).flatten(0, 1) : a,
          first.b_->stack->working.values, first.scale()};
}

Tensor Bank::apply(const Tensor& x, const std::vector<int64_t>& counts, ops::Result result) const {
  if (is_stacked()) return ops::stacked_linear(backend(), x, {stacked_weight(counts)}, counts, result).front();
  std::vector<ops::Weight> weights;
  weights.reserve(members_.size());
  for (const Projection* member : members_) weights.push_back(member->weight());
  return ops::grouped_linear(backend(), x, std::move(weights), counts);
}

Tensors Bank::apply_together(const std::vector<const Bank*>& banks, const Tensor& x,
                             const std::vector<int64_t>& counts) {
  if (std::ranges::all_of(banks, &Bank::is_stacked)) {
    std::vector<ops::Weight> stacks;
    stacks.reserve(banks.size());
    for (const Bank* bank : banks) stacks.push_back(bank->stacked_weight(counts));
    return ops::stacked_linear(banks.front()->backend(), x, stacks, counts);
  }
  Tensors outputs;
  for (const Bank* bank : banks) outputs.push_back(bank->apply(x, counts));
  return outputs;
}

}  // namespace gloam
