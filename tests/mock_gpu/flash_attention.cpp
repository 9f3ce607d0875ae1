// LibTorch's flash attention over packed sequences, each causal with its last query seeing its last key. The operators
// are boxed, since their optional arguments differ between releases.
#include <ATen/TensorOperators.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/ones.h>
#include <torch/library.h>

#include <cmath>

#include "mock_gpu/costs.h"
#include "mock_gpu/operators.h"
#include "mock_gpu/runtime.h"

namespace gloam::mock {
namespace {

using at::Tensor;

class Call {
 public:
  Call(const c10::OperatorHandle& op, torch::jit::Stack& stack)
      : schema_(op.schema()), arguments_(torch::jit::pop(stack, schema_.arguments().size())) {
    for (const Tensor& operand : {tensor("query"), tensor("key"), tensor("value")}) {
      check_is_opened(operand.device());
      TORCH_CHECK(operand.scalar_type() == at::kBFloat16 && operand.dim() == 3 && operand.stride(2) == 1,
                  "flash attention wants [tokens, heads, width] in bfloat16, with contiguous rows");
      TORCH_CHECK(operand.size(2) == width() && width() % 8 == 0 && width() <= 256 && heads() % operand.size(1) == 0,
                  "flash attention wants one width, which is a multiple of 8 up to 256, and whole groups of heads");
    }
    for (const Tensor& starts : {tensor("cum_seq_q"), tensor("cum_seq_k")}) {
      check_is_opened(starts.device());
      TORCH_CHECK(starts.scalar_type() == at::kInt && starts.is_contiguous() && starts.numel() == sequences() + 1 &&
                      sequences() > 0,
                  "flash attention wants int32 starts of at least one sequence");
    }
    for (int64_t sequence = 0; sequence < sequences(); ++sequence) {
      TORCH_CHECK(queries("query", sequence).size(1) <= value("max_q").toInt() &&
                      keys("key", sequence).size(1) <= value("max_k").toInt(),
                  "a sequence is longer than flash attention was told");
    }
    TORCH_CHECK(value("is_causal").toBool() && value("dropout_p").toDouble() == 0, "the mock has no such attention");
  }

  const c10::IValue& value(std::string_view name) const {
    return arguments_.at(schema_.argumentIndexWithName(name).value_or(-1));
  }
  const Tensor& tensor(std::string_view name) const { return value(name).toTensor(); }
  int64_t heads() const { return tensor("query").size(1); }
  int64_t width() const { return tensor("query").size(2); }
  int64_t sequences() const { return tensor("cum_seq_q").numel() - 1; }
  double scale() const { return value("scale").toOptional<double>().value_or(1 / std::sqrt(width())); }

  // A sequence's part of a tensor, as [heads, tokens, width].
  Tensor part(const Tensor& all, std::string_view starts, int64_t sequence) const {
    const auto* rows = tensor(starts).const_data_ptr<int32_t>();
    return all.narrow(0, rows[sequence], rows[sequence + 1] - rows[sequence]).transpose(0, 1);
  }
  Tensor queries(std::string_view name, int64_t sequence) const { return part(tensor(name), "cum_seq_q", sequence); }
  Tensor keys(std::string_view name, int64_t sequence) const { return part(tensor(name), "cum_seq_k", sequence); }

  // In float32, with a copy for each head that shares them.
  Tensor wide_keys(std::string_view name, int64_t sequence) const {
    const Tensor own = keys(name, sequence).to(at::kFloat);
    return own.unsqueeze(1).expand({-1, heads() / own.size(0), -1, -1}).flatten(0, 1);
  }

  Tensor probabilities(int64_t sequence) const {
    const Tensor logits = queries("query", sequence).to(at::kFloat).bmm(wide_keys("key", sequence).mT()) * scale();
    const Tensor later =
        at::ones(logits.sizes().slice(1), logits.options().dtype(at::kBool)).triu(logits.size(2) - logits.size(1) + 1);
    return logits.masked_fill(later, -INFINITY).softmax(2);
  }

  // Each pair of a query and a key takes part in so many matmuls, and each operand is passed over so many times.
  void add_to_trace(double products, double passes) const {
    double pairs = 0;
    for (int64_t sequence = 0; sequence < sequences(); ++sequence) {
      const auto rows = static_cast<double>(queries("query", sequence).size(1));
      pairs += rows * (static_cast<double>(keys("key", sequence).size(1)) - (rows - 1) / 2);
    }
    trace("library", schema_.name(),
          {2 * products * pairs * static_cast<double>(heads() * width()),
           2 * passes * (bytes_of(tensor("query")) + bytes_of(tensor("key")))});
  }

 private:
  const c10::FunctionSchema& schema_;
  std::vector<c10::IValue> arguments_;
};

void forward(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const Call call(op, *stack);
  const Tensor out = at::empty_like(call.tensor("query"));
  call.add_to_trace(2, 1);
  for (int64_t sequence = 0; sequence < call.sequences() && !is_tracing(); ++sequence) {
    call.part(out, "cum_seq_q", sequence).copy_(call.probabilities(sequence).bmm(call.wide_keys("value", sequence)));
  }
  const auto unread = [&](at::IntArrayRef shape) { return at::empty(shape, out.options().dtype(at::kFloat)); };
  torch::jit::push(*stack, out, unread({call.heads(), out.size(0)}), unread({2}), unread({}), unread({0}));
}

void backward(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const Call call(op, *stack);
  const Tensor to_queries = at::empty_like(call.tensor("query"));
  const Tensor to_keys = at::empty_like(call.tensor("key"));
  const Tensor to_values = at::empty_like(call.tensor("value"));
  call.add_to_trace(5, 2);
  for (int64_t sequence = 0; sequence < call.sequences() && !is_tracing(); ++sequence) {
    const Tensor incoming = call.queries("grad_out", sequence).to(at::kFloat);
    const Tensor weights = call.probabilities(sequence);
    const Tensor along = (incoming * call.queries("out", sequence)).sum(2, /*keepdim=*/true);
    const Tensor to_logits = weights * (incoming.bmm(call.wide_keys("value", sequence).mT()) - along) * call.scale();
    const auto store_shared = [&](const Tensor& all, const Tensor& by_head) {
      call.part(all, "cum_seq_k", sequence).copy_(by_head.unflatten(0, {all.size(1), -1}).sum(1));
    };
    call.part(to_queries, "cum_seq_q", sequence).copy_(to_logits.bmm(call.wide_keys("key", sequence)));
    store_shared(to_keys, to_logits.mT().bmm(call.queries("query", sequence).to(at::kFloat)));
    store_shared(to_values, weights.mT().bmm(incoming));
  }
  torch::jit::push(*stack, to_queries, to_keys, to_values);
}

}  // namespace

void register_flash_attention(torch::Library& library) {
  library.impl("_flash_attention_forward", torch::CppFunction::makeFromBoxedFunction<forward>());
  library.impl("_flash_attention_backward", torch::CppFunction::makeFromBoxedFunction<backward>());
}

}  // namespace gloam::mock
