// The operations of torch.ops.gloam. python/gloam/ops.py gives them their shapes for tracing, and joins each to its
// backward operation.
#include <torch/library.h>

#include "base/error.h"
#include "model/layers/key_pools.h"
#include "ops/recurrence.h"
#include "ops/top_k.h"
#include "parallel/differentiable.h"

namespace gloam {
namespace {

using OptionalTensor = std::optional<Tensor>;

// Inside an operation, ATen works as it does in the program: autograd is available, and autocast is off.
class PlainDispatch {
 public:
  explicit PlainDispatch(bool records_gradients) : recording_(records_gradients) {}

 private:
  c10::impl::ForceDispatchKeyGuard keys_{c10::default_included_set, c10::default_excluded_set};
  at::AutoGradMode recording_;
};

// The engine builds its own operands, and so takes these things for granted.
void check_operands(const char* operation, const Tensors& activations, const Tensors& others = {}) {
  const Tensor& first = activations.front();
  const at::ScalarType type = first.scalar_type();
  require(type == at::kFloat || type == at::kBFloat16, operation, ": wanted float32 or bfloat16, and was given ", type);
  require(first.dim() == 3, operation, ": wanted queries of [tokens, heads, width], and was given ", first.sizes());
  for (const Tensor& tensor : activations) {
    require(tensor.scalar_type() == type, operation, ": wanted one type, and was given ", type, " and ",
            tensor.scalar_type());
    require(tensor.dim() >= 2 && tensor.size(1) > 0, operation, ": an operand of shape ", tensor.sizes(),
            " has no heads or no channels");
  }
  for (const Tensors* group : {&activations, &others}) {
    for (const Tensor& tensor : *group) {
      if (!tensor.defined()) continue;
      require(tensor.device() == first.device(), operation, ": wanted one device, and was given ", first.device(),
              " and ", tensor.device());
    }
  }
  if (!first.is_cpu()) {
    TORCH_WARN_ONCE("torch.ops.gloam has kernels for CPUs only. On ", first.device(),
                    " it computes with plain ATen, in memory linear in the length, but slowly.");
  }
}

ops::Runs runs_of(const char* operation, const Tensor& cu_seqlens, int64_t tokens) {
  require(cu_seqlens.dim() == 1 && (cu_seqlens.scalar_type() == at::kInt || cu_seqlens.scalar_type() == at::kLong),
          operation, ": wanted cu_seqlens as a vector of int32 or int64, and was given ", cu_seqlens.scalar_type(), " ",
          cu_seqlens.sizes());
  const std::vector<int64_t> borders = to_vector(cu_seqlens);
  require(!borders.empty() && borders.front() == 0 && borders.back() == tokens &&
              std::ranges::adjacent_find(borders, std::greater_equal{}) == borders.end(),
          operation, ": cu_seqlens must rise strictly from 0 to the ", tokens, " tokens, and is ",
          at::IntArrayRef(borders));
  ops::Runs runs;
  for (size_t end = 1; end < borders.size(); ++end) {
    runs.push_back({{borders[end - 1], borders[end]}, 0, borders[end - 1]});
  }
  return runs;
}

// The kernels stop reading a row at its first unused slot.
void check_unused_slots_last(const char* operation, const Tensor& selection) {
  require(selection.dim() == 2 && selection.size(1) > 0, operation,
          ": wanted a selection of [tokens, slots], and was given ", selection.sizes());
  const Tensor unused = selection < 0;
  require(!(selection < -1).any().item<bool>() && !(unused.slice(1, 0, -1) > unused.slice(1, 1)).any().item<bool>(),
          operation, ": a row of the selection must hold its positions first, and then only -1");
}

ops::Visibility visibility_of(const char* operation, const Tensors& inputs, const OptionalTensor& selection,
                              const Tensor& cu_seqlens) {
  check_operands(operation, inputs, {selection.value_or(Tensor())});
  const int64_t tokens = inputs[0].size(0);
  require(inputs[2].size(0) == tokens, operation, ": there are ", tokens, " queries and ", inputs[2].size(0), " keys");
  ops::Visibility visibility{runs_of(operation, cu_seqlens, tokens)};
  if (selection) {
    check_unused_slots_last(operation, *selection);
    visibility.selection = selection->contiguous();
  }
  return visibility;
}

// A traced graph can hold only tensors between its two passes, not the closure that the engine records. So a backward
// operation is given the inputs, and runs the forward pass again.
Tensors gradients_by_replay(Tensors inputs, const Tensor& gradient,
                            const std::function<Tensor(const Tensors&)>& forward) {
  const PlainDispatch dispatch(/*records_gradients=*/true);
  for (Tensor& input : inputs) input = input.detach().requires_grad_();
  Tensors gradients = gradients_of(forward(inputs), gradient, inputs);
  for (Tensor& result : gradients) result = result.contiguous();
  return gradients;
}

// The two forms of attention take the same arguments.
struct Absorbed {
  static constexpr const char* kName = "sparse_attention";
  static constexpr auto kAttend = &ops::sparse_attention;
};

struct Expanded {
  static constexpr const char* kName = "expanded_attention";
  static constexpr auto kAttend = &ops::flash_attention;
};

template <typename Form>
Tensor attend(const Tensors& inputs, const OptionalTensor& selection, const Tensor& cu_seqlens, double scale) {
  const ops::Visibility visibility = visibility_of(Form::kName, inputs, selection, cu_seqlens);
  return Form::kAttend(ops::kFloat32Kernels, inputs[0], inputs[1], inputs[2], visibility, scale, /*peaks=*/{},
                       /*savings=*/{});
}

template <typename Form>
Tensor attention(const Tensor& queries, const Tensor& second, const Tensor& third, const OptionalTensor& selection,
                 const Tensor& cu_seqlens, double scale) {
  const PlainDispatch dispatch(/*records_gradients=*/false);
  return attend<Form>({queries, second, third}, selection, cu_seqlens, scale);
}

template <typename Form>
Tensors attention_backward(const Tensor& gradient, const Tensor& queries, const Tensor& second, const Tensor& third,
                           const OptionalTensor& selection, const Tensor& cu_seqlens, double scale) {
  return gradients_by_replay({queries, second, third}, gradient,
                             [&](const Tensors& inputs) { return attend<Form>(inputs, selection, cu_seqlens, scale); });
}

Tensor select_keys(const Tensor& queries, const Tensor& weights, const Tensor& keys, const Tensor& cu_seqlens,
                   int64_t slots, int64_t pool_size) {
  const PlainDispatch dispatch(/*records_gradients=*/false);
  check_operands("select_keys", {queries, keys}, {weights});
  require(pool_size > 0, "select_keys: pool_size must be positive, and is ", pool_size);
  require(weights.sizes() == queries.sizes().slice(0, 2), "select_keys: queries ", queries.sizes(), " and weights ",
          weights.sizes(), " do not fit");
  const ops::Runs runs = runs_of("select_keys", cu_seqlens, queries.size(0));
  int64_t whole_pools = 0;
  for (const ops::Run& run : runs) whole_pools += run.rows.size() / pool_size;
  require(keys.size(0) == whole_pools, "select_keys: the samples have ", whole_pools, " whole pools of ", pool_size,
          ", and there are ", keys.size(0), " keys");
  if (pool_size == 1) return ops::select_keys(ops::kFloat32Kernels, {queries, weights, keys}, runs, slots);

  const KeyPools pools(runs, pool_size, queries.device());
  const ops::IndexerInputs pooled{queries.index_select(0, pools.query_rows()),
                                  weights.index_select(0, pools.query_rows()), keys};
  return pools.to_tokens(ops::select_keys(ops::kFloat32Kernels, pooled, pools.runs(), slots));
}

// Returns the output, and each sample's last state as [samples, heads, key width, value width].
std::tuple<Tensor, Tensor> recur(const Tensors& inputs, const Tensor& cu_seqlens) {
  const Tensor& log_decays = inputs[3];
  const Tensor& betas = inputs[4];
  check_operands("kda", {inputs[0], inputs[1], inputs[2]}, {log_decays, betas});
  require(log_decays.scalar_type() == at::kFloat && betas.scalar_type() == at::kFloat && betas.dim() == 2,
          "kda: wanted float32 log decays and float32 strengths of [tokens, heads], and was given ",
          log_decays.scalar_type(), " and ", betas.scalar_type(), " ", betas.sizes());
  const ops::Runs runs = runs_of("kda", cu_seqlens, inputs[0].size(0));
  ops::RecurrenceEnds ends;
  for (int64_t run = 0; run < std::ssize(runs); ++run) ends.kept_runs.push_back(run);
  const auto [out, states] = ops::recurrence(
      ops::kFloat32Kernels, {inputs[0], inputs[1], inputs[2], log_decays, betas.unsqueeze(2)}, runs, ends);
  return {out, states.transpose(1, 2).clone(at::MemoryFormat::Contiguous)};
}

std::tuple<Tensor, Tensor> kda(const Tensor& queries, const Tensor& keys, const Tensor& values,
                               const Tensor& log_decays, const Tensor& betas, const Tensor& cu_seqlens) {
  const PlainDispatch dispatch(/*records_gradients=*/false);
  return recur({queries, keys, values, log_decays, betas}, cu_seqlens);
}

Tensors kda_backward(const Tensor& out_gradient, const Tensor& states_gradient, const Tensor& queries,
                     const Tensor& keys, const Tensor& values, const Tensor& log_decays, const Tensor& betas,
                     const Tensor& cu_seqlens) {
  const auto joined = [](const Tensor& out, const Tensor& states) {
    return at::cat({out.flatten(), states.flatten()});
  };
  return gradients_by_replay({queries, keys, values, log_decays, betas}, joined(out_gradient, states_gradient),
                             [&](const Tensors& inputs) { return std::apply(joined, recur(inputs, cu_seqlens)); });
}

template <typename Function>
void define(torch::Library& library, const char* schema, Function* function) {
  library.def(schema, torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, function),
              {at::Tag::pt2_compliant_tag});
}

}  // namespace
}  // namespace gloam

TORCH_LIBRARY(gloam, library) {
  using gloam::Absorbed, gloam::Expanded, gloam::define;
  library.set_python_module("gloam.ops");
  define(library,
         "sparse_attention(Tensor queries, Tensor query_tails, Tensor keys, Tensor? selection, Tensor cu_seqlens, "
         "float scale) -> Tensor",
         gloam::attention<Absorbed>);
  define(library,
         "sparse_attention_backward(Tensor gradient, Tensor queries, Tensor query_tails, Tensor keys, "
         "Tensor? selection, Tensor cu_seqlens, float scale) -> Tensor[]",
         gloam::attention_backward<Absorbed>);
  define(library,
         "expanded_attention(Tensor queries, Tensor keys, Tensor values, Tensor? selection, Tensor cu_seqlens, "
         "float scale) -> Tensor",
         gloam::attention<Expanded>);
  define(library,
         "expanded_attention_backward(Tensor gradient, Tensor queries, Tensor keys, Tensor values, "
         "Tensor? selection, Tensor cu_seqlens, float scale) -> Tensor[]",
         gloam::attention_backward<Expanded>);
  define(library,
         "select_keys(Tensor queries, Tensor weights, Tensor keys, Tensor cu_seqlens, int slots, int pool_size=1) "
         "-> Tensor",
         gloam::select_keys);
  define(library,
         "kda(Tensor queries, Tensor keys, Tensor values, Tensor log_decays, Tensor strengths, Tensor cu_seqlens) "
         "-> (Tensor, Tensor)",
         gloam::kda);
  define(library,
         "kda_backward(Tensor out_gradient, Tensor states_gradient, Tensor queries, Tensor keys, Tensor values, "
         "Tensor log_decays, Tensor strengths, Tensor cu_seqlens) -> Tensor[]",
         gloam::kda_backward);
  // A selection is made of integers, and has no gradient.
  library.impl("select_keys", c10::DispatchKey::Autograd, torch::CppFunction::makeFallthrough());
}
