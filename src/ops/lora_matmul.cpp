#include "ops/lora_matmul.h"

#include "ops/views.h"

namespace gloam::ops {
namespace {

// The first columns of a piece's activations. It takes one step, since a small matmul is as quick as a few views.
Tensor part(const Tensor& activations, const Piece& piece, int64_t columns) {
  const int64_t offset = piece.tokens.begin * activations.stride(0) + piece.head * activations.stride(1);
  return activations.as_strided({piece.tokens.size(), columns}, {activations.stride(0), activations.stride(-1)},
                                activations.storage_offset() + offset);
}

Tensor part(const Tensor& activations, const Piece& piece) { return part(activations, piece, activations.size(-1)); }

Tensor low_rank_part(const Tensor& low_rank, const Piece& piece, const Weight& weight) {
  return part(low_rank, piece, weight.a.size(0));
}

// Of W, B or their gradients.
Stored own_rows(const Stored& matrix, const Piece& piece) {
  return piece.weight_rows.size() == matrix.shape()[0] ? matrix : matrix.slice(0, piece.weight_rows);
}

Shape with_width(const Tensor& activations, int64_t width) {
  return resized(activations.sizes(), activations.dim() - 1, width);
}

// A matrix stored as [outer, inner], as the right operand of a matmul that goes in `direction`.
Stored facing(const Stored& matrix, Direction direction) {
  return direction == Direction::kOutward ? matrix.transposed() : matrix;
}

// The factor that activations going in `direction` meet first.
Tensor first_factor(const Weight& weight, const Piece& piece, Direction direction) {
  return direction == Direction::kOutward ? weight.a : own_rows(weight.b, piece).values;
}

}  // namespace

LoraMatmul::LoraMatmul(const Backend& backend, std::vector<Weight> weights, std::vector<Piece> pieces)
    : backend_(backend), weights_(std::move(weights)), pieces_(std::move(pieces)) {
  for (const Weight& weight : weights_) {
    if (weight.adapted()) rank_ = std::max(rank_, weight.a.size(0));
  }
}

Side LoraMatmul::with_low_rank(const Tensor& full, Direction direction) const {
  Side side{with_contiguous_rows(full), {}};
  if (rank_ == 0) return side;
  side.low_rank = at::empty(with_width(full, rank_), float32_like(full));
  std::vector<Matmul> matmuls;
  for (const Piece& piece : pieces_) {
    const Weight& weight = weights_[piece.weight];
    if (!weight.adapted() || piece.tokens.empty()) continue;
    matmuls.push_back({low_rank_part(side.low_rank, piece, weight),
                       {{part(side.full, piece), facing(first_factor(weight, piece, direction), direction)}},
                       /*accumulate=*/false,
                       weight.scale});
  }
  run_matmuls(backend_, matmuls);
  return side;
}

Tensor LoraMatmul::project(const Side& from, Direction direction, at::ScalarType type, const Tensor& sum) const {
  const int64_t width =
      direction == Direction::kOutward ? pieces_.front().weight_rows.size() : weights_.front().inner();
  const Tensor to = sum.defined() ? sum : at::empty(with_width(from.full, width), from.full.options().dtype(type));
  std::vector<Matmul> matmuls;
  for (const Piece& piece : pieces_) {
    if (piece.tokens.empty()) continue;
    const Weight& weight = weights_[piece.weight];
    Matmul matmul{
        part(to, piece), {{part(from.full, piece), facing(own_rows(weight.base, piece), direction)}}, sum.defined()};
    if (weight.adapted()) {
      matmul.terms.push_back({low_rank_part(from.low_rank, piece, weight),
                              facing(first_factor(weight, piece, reverse(direction)), direction)});
    }
    matmuls.push_back(std::move(matmul));
  }
  run_matmuls(backend_, matmuls);
  return to;
}

void LoraMatmul::add_gradients(const Side& inner, const Side& outer, const Wanted& wanted, Tensors& gradients) const {
  const Tensors tensors = parameters();
  gradients.resize(tensors.size());
  std::vector<Matmul> matmuls;
  // Returns whether a matmul must add to the gradient. One that fills all of a new gradient need not.
  const auto prepare = [&](size_t index, bool filled) {
    if (gradients[index].defined()) return true;
    gradients[index] = at::empty(tensors[index].sizes(), float32_like(tensors[index]));
    if (!filled) gradients[index].zero_();
    return !filled;
  };
  const auto add_to_rows = [&](size_t index, const Piece& piece, const Tensor& right) {
    const bool accumulate = prepare(index, piece.weight_rows.size() == tensors[index].size(0));
    matmuls.push_back({own_rows(gradients[index], piece).values, {{part(outer.full, piece).t(), right}}, accumulate});
  };

  std::vector<std::vector<Term>> terms_of_a(weights_.size());  // all pieces of a weight share its A
  for (const Piece& piece : pieces_) {
    const Weight& weight = weights_[piece.weight];
    const size_t first = piece.weight * kFactors;
    if (wanted[first + kBase]) add_to_rows(first + kBase, piece, part(inner.full, piece));
    if (wanted[first + kB]) add_to_rows(first + kB, piece, low_rank_part(inner.low_rank, piece, weight));
    if (wanted[first + kA]) {
      terms_of_a[piece.weight].push_back({low_rank_part(outer.low_rank, piece, weight).t(), part(inner.full, piece)});
    }
  }
  for (size_t weight = 0; weight < weights_.size(); ++weight) {
    const size_t index = weight * kFactors + kA;
    if (!wanted[index]) continue;
    const bool accumulate = prepare(index, true);
    matmuls.push_back({gradients[index], std::move(terms_of_a[weight]), accumulate});
  }
  run_matmuls(backend_, matmuls);
}

}  // namespace gloam::ops
