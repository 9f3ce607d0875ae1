// A linear map that hides its weight. Every way to use it runs through both the base and the adapter, and there is no
// way to read the matrix, so no layer can bypass an adapter.
#pragma once

#include <optional>

#include "model/scope.h"
#include "ops/head_loss.h"

namespace gloam {

class Projection {
 public:
  Projection(Scope scope, Split split, Parameter& weight, Parameter* bias);

  // As in ops/linear.h. With columns split by tensor parallel, the result is this rank's partial sum.
  Tensor apply(const Tensor& x, std::optional<at::ScalarType> type = std::nullopt) const;
  // The outputs of some of this rank's rows, and of several ascending ranges of them.
  Tensor apply_rows(const Tensor& x, Range rows, std::optional<at::ScalarType> type = std::nullopt) const;
  Tensors apply_ranges(const Tensor& x, const std::vector<Range>& ranges) const;
  Tensor absorb(const Tensor& x, Range rows) const;
  Tensor expand(const Tensor& x, Range rows) const;
  static Tensors apply_together(const std::vector<const Projection*>& projections, const Tensor& x,
                                std::optional<Range> rows = std::nullopt);

  // As the language-model head.
  ops::HeadLoss loss(const Tensor& x, const ops::HeadTargets& targets) const;
  Tensor logits(const Tensor& x) const;  // float32, with those of all tensor-parallel ranks

  // The module's path, by which PEFT knows it.
  const std::string& name() const { return scope_.path(); }
  const std::string& weight_name() const { return weight_->name; }

  int64_t outer() const { return weight_->shape[0]; }
  int64_t inner() const { return weight_->shape[1]; }
  bool is_tied() const { return weight_->tied; }
  bool is_routed() const { return scope_.routed(); }

  void set_bands(Bands bands) { weight_->bands = std::move(bands); }
  void set_head_matrices(Shape heights) { weight_->head_matrices = std::move(heights); }

  // For QK-Clip, which multiplies each output by its factor, [outer], in this rank's shards of the weight and bias.
  void mark_as_scaling_logits();
  void scale_outputs(const Tensor& factors) const;

  // Whether an adapter here could learn from the language loss, and whether "all-linear" puts one here.
  bool can_adapt() const { return scope_.role() == Role::kModel && !closed_; }
  bool in_all_linear() const { return can_adapt() && !is_routed() && !is_head_; }

  // For a matrix that PEFT does not treat as a linear layer, such as a router.
  void close_to_adapters();
  void mark_as_head();
  void mark_as_absorbed() { is_absorbed_ = true; }

  bool adapted() const { return a_ != nullptr; }

  // The elements of a row of its input that the backward pass keeps. A frozen map needs none.
  int64_t kept_input() const { return adapted() || weight_->trainable ? inner() : 0; }

  // Declares the factors A and B. A starts as PEFT's does, and B at zero.
  void add_adapter(int64_t rank, double scale);
  // Refuses a rate that this projection could not apply exactly.
  void set_dropout(double rate);
  // The most that its temporaries then take for a token: three outputs in float32, or the mask and what it leaves.
  double dropout_bytes() const { return dropout_ > 0 ? static_cast<double>(std::max(12 * outer(), 9 * inner())) : 0; }
  // Switches the adapter off, or on again.
  void mute_adapter(bool muted) { muted_ = muted; }

 private:
  friend class Bank;

  ops::Weight weight() const;
  double scale() const { return muted_ ? 0 : scale_; }
  bool drops() const { return dropout_ > 0 && scope_.dropout_tokens().seeds.defined(); }
  Tensor apply_with_dropout(const Tensor& x, Range rows) const;  // float32

  Scope scope_;
  Split split_;
  Parameter* weight_;
  Parameter* bias_;
  Parameter* a_ = nullptr;
  Parameter* b_ = nullptr;
  double scale_ = 0;
  double dropout_ = 0;
  bool muted_ = false;
  bool closed_ = false;
  bool is_head_ = false;
  bool is_absorbed_ = false;
};

}  // namespace gloam
