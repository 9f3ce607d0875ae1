#include "ops/gpu/grouped_matmul.h"

#include "device/gpu.h"
#include "ops/gpu/coded_matmul.h"
#include "ops/gpu/views.h"
#include "parallel/differentiable.h"

namespace gloam::ops {
namespace {

// Stacks that share their input. Their outputs lie side by side, so that one matmul serves them all.
class GroupedMatmul {
 public:
  GroupedMatmul(const Backend& backend, std::vector<Weight> stacks, std::shared_ptr<const Grouping> grouping,
                std::optional<int64_t> slab_bytes)
      : factors_(backend.factors),
        stacks_(std::move(stacks)),
        grouping_(std::move(grouping)),
        slab_bytes_(slab_bytes),
        count_(grouping_->all.count()),
        inner_(stacks_.front().inner()) {
    for (const Weight& stack : stacks_) {
      const int64_t rank = stack.adapted() ? stack.a.size(0) / count_ : 0;
      outputs_.push_back({outer_, outer_ + stack.outer() / count_});
      ranks_.push_back({rank_, rank_ + rank});
      outer_ = outputs_.back().end;
      rank_ += round_up(rank, kGroupAlignment);
    }
  }

  Tensors apply(const Tensor& x, Result result) const {
    Tensors inputs = tensors_of(stacks_);
    inputs.push_back(x);
    return differentiable_many(inputs, [&](const Wanted& wanted) {
      const Tensor inner = x.to(at::kBFloat16);
      const Tensor low_rank = with_low_rank(inner, Direction::kOutward);
      const Tensor outer = result == Result::kRead ? project(inner, low_rank, Direction::kOutward)
                                                   : inner.new_empty({1, outer_}).expand({x.size(0), outer_});
      Tensors outputs;
      for (const Range columns : outputs_) outputs.push_back(slice_of(outer, 1, columns));
      const bool trains = std::find(wanted.begin(), wanted.end() - 1, true) != wanted.end() - 1;
      return RecordedMany{outputs,
                          {trains ? inner : Tensor(), low_rank},
                          [*this, wanted](const Tensors& saved, const Tensors& incoming) {
                            return backward(saved[0], saved[1], side_by_side(incoming), wanted);
                          }};
    });
  }

 private:
  Tensor by_member(const Tensor& stacked) const { return stacked.unflatten(0, {count_, -1}); }

  // A: [members, rank, inner]. B: [members, outer, rank], scaled, with a block on its diagonal for each stack.
  Tensors rounded_factors() const {
    return FactorCache::recall(factors_, stacks_, [&] {
      const at::TensorOptions options = stacks_.front().base.values.options().dtype(at::kBFloat16);
      Tensors rounded{at::empty({count_, rank_, inner_}, options), at::empty({count_, outer_, rank_}, options)};
      if (std::ranges::any_of(ranks_, [](Range own) { return own.size() % kGroupAlignment != 0; })) rounded[0].zero_();
      if (stacks_.size() > 1 || ranks_.front().size() < rank_) rounded[1].zero_();
      for (size_t index = 0; index < stacks_.size(); ++index) {
        const Weight& stack = stacks_[index];
        if (!stack.adapted()) continue;
        slice_of(rounded[0], 1, ranks_[index]).copy_(by_member(stack.a));
        Tensor block = block_of(rounded[1], index);
        at::mul_out(block, by_member(stack.b), at::scalar_tensor(stack.scale));
      }
      return rounded;
    });
  }

  Tensor block_of(const Tensor& all_b, size_t stack) const {
    return slice_of(slice_of(all_b, 1, outputs_[stack]), 2, ranks_[stack]);
  }

  // Matrices that map the inner side to the outer, as the right operand of a matmul that goes in `direction`.
  static Tensor facing(const Tensor& matrices, Direction direction) {
    return direction == Direction::kOutward ? matrices.mT() : matrices;
  }

  Tensor with_low_rank(const Tensor& full, Direction direction) const {
    if (rank_ == 0) return {};
    return grouped_mm(full, facing(rounded_factors()[direction == Direction::kOutward ? 0 : 1], direction),
                      grouping_->all);
  }

  std::vector<Slab> slabs() const {
    const int64_t member_bytes = 2 * outer_ * inner_;
    int64_t bytes = slab_bytes_.value_or(kLeastSlabBytes);
    if (!slab_bytes_ && count_ * member_bytes > bytes) bytes = std::max(bytes, gpu()->module().free_bytes() / 2);
    return grouping_->slabs(bytes / member_bytes);
  }

  // A slab's matrices, each lengthened by the factor that follows `low_rank`: [W | B] outward, and W above A inward.
  Tensor rounded_slab(const Slab& slab, Direction direction) const {
    const bool outward = direction == Direction::kOutward;
    const Tensor matrices =
        at::empty({slab.groups.count(), outer_ + (outward ? 0 : rank_), inner_ + (outward ? rank_ : 0)},
                  stacks_.front().base.values.options().dtype(at::kBFloat16));
    for (size_t index = 0; index < stacks_.size(); ++index) {
      to_bfloat16(stacks_[index].base, count_, slab.members(),
                  slice_of(matrices, 1, outputs_[index]).narrow(2, 0, inner_));
    }
    if (rank_ > 0) {
      to_bfloat16(rounded_factors()[outward ? 1 : 0].flatten(0, 1), count_, slab.members(),
                  matrices.narrow(outward ? 2 : 1, -rank_, rank_));
    }
    return matrices;
  }

  Tensor project(const Tensor& full, const Tensor& low_rank, Direction direction) const {
    const bool outward = direction == Direction::kOutward;
    if (const Tensor& base = stacks_.front().base.values; stacks_.size() == 1 && base.scalar_type() == at::kBFloat16) {
      Tensor result = grouped_mm(full, facing(by_member(base), direction), grouping_->all);
      if (rank_ == 0) return result;
      return result.add_(grouped_mm(low_rank, facing(rounded_factors()[outward ? 1 : 0], direction), grouping_->all));
    }
    std::vector<Stored> bases;
    bases.reserve(stacks_.size());
    for (const Weight& stack : stacks_) bases.push_back(stack.base);
    const LowRankTerm term{low_rank, rank_ > 0 ? rounded_factors()[outward ? 1 : 0] : Tensor()};
    if (Tensor result = coded_matmul(bases, direction, full, term, grouping_->all); result.defined()) return result;

    // Where the base is copied anyway, one matmul takes it and the adapter, which spares three passes over the result.
    Tensors parts;
    for (const Slab& slab : slabs()) {
      const Tensor rows =
          rank_ > 0 ? at::cat({rows_of(full, slab.rows), rows_of(low_rank, slab.rows)}, 1) : rows_of(full, slab.rows);
      parts.push_back(grouped_mm(rows, facing(rounded_slab(slab, direction), direction), slab.groups));
    }
    if (parts.empty()) return at::empty({0, outward ? outer_ : inner_}, full.options());
    return parts.size() == 1 ? parts.front() : at::cat(parts);
  }

  Tensor scaled(const Tensor& low_rank) const {
    const Tensor copy = low_rank.clone();
    for (size_t index = 0; index < stacks_.size(); ++index) slice_of(copy, 1, ranks_[index]).mul_(stacks_[index].scale);
    return copy;
  }

  // Sets the rows that a slab's members have in a stack's gradient.
  void store(const Tensor& gradient, const Slab& slab, const Tensor& values) const {
    if (slab.members().are_consecutive()) {
      by_member(gradient).narrow(0, slab.listed.front(), slab.groups.count()).copy_(values);
    } else {
      by_member(gradient).index_copy_(0, slab.listed_on_device.to(at::kLong), values.to(at::kFloat));
    }
  }

  // Hands each stack that wants it its part of the gradient of one kind of matrix, which is made only then.
  void deal(const Tensors& gradients, Factor factor, const Slab& slab, const Tensor& left, const Tensor& right) const {
    Tensor all;
    for (size_t index = 0; index < stacks_.size() && !slab.rows.empty(); ++index) {
      const Tensor& gradient = gradients[index * kFactors + factor];
      if (!gradient.defined()) continue;
      if (!all.defined()) all = correlate_groups(rows_of(left, slab.rows), rows_of(right, slab.rows), slab.groups);
      store(gradient, slab,
            factor == kB ? block_of(all, index) : slice_of(all, 1, (factor == kA ? ranks_ : outputs_)[index]));
    }
  }

  Tensors backward(const Tensor& inner, const Tensor& inner_low_rank, const Tensor& outer, const Wanted& wanted) const {
    const Tensors tensors = tensors_of(stacks_);
    Tensors gradients(tensors.size());
    bool trains_base = false;
    for (size_t index = 0; index < tensors.size(); ++index) {
      if (!wanted[index]) continue;
      trains_base = trains_base || index % kFactors == kBase;
      gradients[index] = at::empty(tensors[index].sizes(), float32_like(outer));
      if (grouping_->busy.groups.count() < count_) gradients[index].zero_();
    }
    const Tensor outer_low_rank = with_low_rank(outer, Direction::kInward);
    for (const Slab& slab : trains_base ? slabs() : std::vector<Slab>()) deal(gradients, kBase, slab, outer, inner);
    deal(gradients, kA, grouping_->busy, outer_low_rank, inner);
    if (rank_ > 0) deal(gradients, kB, grouping_->busy, outer, scaled(inner_low_rank));
    gradients.push_back(wanted.back() ? project(outer, outer_low_rank, Direction::kInward) : Tensor());
    return gradients;
  }

  FactorCache* factors_;
  std::vector<Weight> stacks_;
  std::shared_ptr<const Grouping> grouping_;
  std::optional<int64_t> slab_bytes_;
  int64_t count_;
  int64_t inner_;
  int64_t outer_ = 0;
  int64_t rank_ = 0;
  std::vector<Range> outputs_;
  std::vector<Range> ranks_;  // each starts at a multiple of kGroupAlignment, and zeros fill the gaps
};

}  // namespace

Tensors stacked_linear_on_gpu(const Backend& backend, const Tensor& x, const std::vector<Weight>& stacks,
                              const std::vector<int64_t>& counts, Result result, std::optional<int64_t> slab_bytes) {
  const auto grouping = std::make_shared<const Grouping>(counts, x.device());
  const auto apply = [&](const std::vector<Weight>& together) {
    return GroupedMatmul(backend, together, grouping, slab_bytes).apply(x, result);
  };
  // To lie side by side, stacks that are bfloat16 already would have to be copied.
  const auto is_read_in_place = [](const Weight& stack) { return stack.base.values.scalar_type() == at::kBFloat16; };
  if (std::ranges::none_of(stacks, is_read_in_place)) return apply(stacks);
  Tensors outputs;
  for (const Weight& stack : stacks) outputs.push_back(apply({stack}).front());
  return outputs;
}

}  // namespace gloam::ops
