// Prints the rate of each CPU kernel beside the machine's peak and its ATen reference's.
//
//   gloam_kernel_benchmark [THREADS [WORD]]
//
// WORD keeps only the rows whose name contains it. A rate counts the arithmetic that the result needs, so masked keys
// and recomputed scores lower it.
#include <chrono>
#include <cmath>
#include <iomanip>
#include <iostream>

#include "base/text.h"
#include "kernels/cpu/threads.h"
#include "kernels/cpu/tiles.h"
#include "ops/attention.h"
#include "ops/backend.h"
#include "ops/head_loss.h"
#include "ops/matmul.h"
#include "ops/recurrence.h"
#include "ops/top_k.h"
#include "parallel/differentiable.h"

namespace gloam {
namespace {

using Work = std::function<void(const ops::Backend& backend)>;

// The inputs are made by `prepare`, and only for the rows that run.
struct Row {
  std::string name;
  int64_t multiply_adds;
  std::function<Work()> prepare;
  at::ScalarType activations = at::kFloat;
};

// The best of several runs, which is the one that other processes disturbed least.
double gigaflops(int64_t multiply_adds, const std::function<void()>& work) {
  constexpr double kSecondsToSpend = 0.4;
  constexpr int kFewestRuns = 2;  // the first one also faults its pages in
  double best = INFINITY;
  double spent = 0;
  for (int runs = 0; runs < kFewestRuns || spent < kSecondsToSpend; ++runs) {
    const auto start = std::chrono::steady_clock::now();
    work();
    const double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    best = std::min(best, seconds);
    spent += seconds;
  }
  return 2e-9 * static_cast<double>(multiply_adds) / best;
}

// The register tile on operands that stay in L1, where nothing but the multipliers limits it.
double peak_gigaflops() {
  constexpr int64_t kRepeats = 5000;
  constexpr int64_t kDepth = 256;
  const kernels::Extent extent{kernels::kStripRows, kDepth, kernels::simd().panel_width};
  const int64_t threads = kernels::thread_count();
  const Tensor ones = at::ones({kDepth * 2});
  const Tensor outs = at::empty({threads, extent.rows * extent.columns});
  const kernels::InRows operand{ones.const_data_ptr<float>(), kernels::kPadding};
  const kernels::Panels right = kernels::unpacked({operand.data, 0});
  return gigaflops(threads * kRepeats * extent.rows * extent.depth * extent.columns, [&] {
    kernels::parallel_for(threads, [&](int64_t thread) {
      const kernels::OutRows out{outs[thread].data_ptr<float>(), extent.columns};
      for (int64_t i = 0; i < kRepeats; ++i) multiply_tiles(operand, right, out, extent, kernels::Write::kReplace);
    });
  });
}

Stored matrix(int64_t rows, int64_t columns, at::ScalarType type = at::kFloat) {
  const Tensor values = at::randn({rows, columns});
  return type == at::kFloat8_e4m3fn ? quantize(values, {128, 128}) : values.to(type);
}

// Which matmul of a weight [outer, inner] with its tokens' activations x and their gradients g.
enum class Role : uint8_t { kForward, kInputGradient, kWeightGradient };

struct Layer {
  int64_t tokens;
  int64_t inner;
  int64_t outer;
  at::ScalarType type = at::kFloat;
  int64_t experts = 1;  // each with so many tokens
  at::ScalarType activations = at::kFloat;
};

Row matmul(std::string_view name, Role role, Layer layer) {
  const auto term = [=]() -> ops::Term {
    const Stored weight = matrix(layer.outer, layer.inner, layer.type);
    const auto rows = [&](int64_t width) { return matrix(layer.tokens, width, layer.activations); };
    if (role == Role::kForward) return {rows(layer.inner), weight.transposed()};
    if (role == Role::kInputGradient) return {rows(layer.outer), weight};
    return {rows(layer.outer).transposed(), rows(layer.inner)};
  };
  return {concat(name, ", ", layer.tokens, " x ", layer.inner, " to ", layer.outer),
          layer.experts * layer.tokens * layer.inner * layer.outer,
          [=] {
            std::vector<ops::Matmul> matmuls;
            for (int64_t expert = 0; expert < layer.experts; ++expert) {
              const ops::Term operands = term();
              matmuls.push_back({at::empty({operands.left.values.size(0), operands.right.values.size(1)}), {operands}});
            }
            return [=](const ops::Backend& backend) { ops::run_matmuls(backend, matmuls); };
          },
          layer.activations};
}

void add_matmuls(std::vector<Row>& rows) {
  using enum Role;
  rows.insert(
      rows.end(),
      {matmul("matmul", kForward, {2048, 4096, 1024}),
       matmul("matmul", kForward, {2048, 576, 1536}),
       matmul("matmul", kForward, {1024, 6144, 2048}),
       matmul("matmul, bfloat16", kForward, {1024, 6144, 2048, at::kBFloat16}),
       matmul("bfloat16 run", kForward, {2048, 4096, 1024, at::kBFloat16, 1, at::kBFloat16}),
       matmul("bfloat16 run, input gradient", kInputGradient, {2048, 4096, 1024, at::kBFloat16, 1, at::kBFloat16}),
       matmul("bfloat16 run, weight gradient", kWeightGradient, {2048, 4096, 1024, at::kBFloat16, 1, at::kBFloat16}),
       matmul("matmul, FP8", kForward, {1024, 6144, 2048, at::kFloat8_e4m3fn}),
       matmul("matmul, input gradient", kInputGradient, {2048, 4096, 1024}),
       matmul("matmul, weight gradient", kWeightGradient, {2048, 4096, 1024}),
       matmul("LoRA A", kForward, {2048, 4096, 16}),
       matmul("LoRA B", kForward, {2048, 16, 4096}),
       matmul("LoRA A's gradient", kWeightGradient, {2048, 4096, 16}),
       matmul("LoRA B's gradient", kWeightGradient, {2048, 16, 4096}),
       matmul("32 experts", kForward, {256, 1024, 384, at::kFloat, 32}),
       matmul("32 experts", kForward, {16, 1024, 384, at::kFloat, 32}),
       matmul("32 experts, input gradient", kInputGradient, {16, 1024, 384, at::kFloat, 32}),
       matmul("2 experts, FP8", kForward, {64, 6144, 2048, at::kFloat8_e4m3fn, 2}),
       matmul("one row", kForward, {1, 6144, 2048}),
       matmul("one row, bfloat16", kForward, {1, 6144, 2048, at::kBFloat16}),
       matmul("one row, FP8", kForward, {1, 6144, 2048, at::kFloat8_e4m3fn})});
}

// The last `queries` queries of a sample of `length` tokens, each attending to at most `slots` keys.
struct Span {
  int64_t length;
  int64_t queries;
  int64_t slots;

  std::string name() const {
    return slots < length ? concat("top-", slots, " of ", length) : concat(length, " tokens");
  }
  ops::Runs runs() const { return {{.rows = {0, queries}, .position = length - queries}}; }

  int64_t pairs() const {
    int64_t count = 0;
    for (int64_t seen = length - queries + 1; seen <= length; ++seen) count += std::min(seen, slots);
    return count;
  }

  ops::IndexerInputs indexer_inputs(int64_t heads, int64_t width) const {
    return {at::randn({queries, heads, width}), at::randn({queries, heads}), at::randn({length, width})};
  }

  // A random selection, which is the worst case for the caches.
  ops::Visibility visibility() const {
    return {runs(),
            slots < length ? ops::select_keys(ops::kFloat32Kernels, indexer_inputs(4, 16), runs(), slots) : Tensor()};
  }
};

using Attention = Tensor (*)(const ops::Backend&, const Tensor&, const Tensor&, const Tensor&, const ops::Visibility&,
                             double, const Tensor&, const ops::Savings&);

// The backward pass has twice the forward pass's matmuls.
void add_attention(std::vector<Row>& rows, const std::string& name, Attention attend, Span span,
                   const std::vector<Shape>& shapes, int64_t per_pair) {
  for (const bool backward : {false, true}) {
    rows.push_back({concat(name, ", ", span.name(), backward ? ", both passes" : ", forward"),
                    span.pairs() * per_pair * (backward ? 3 : 1), [=] {
                      Tensors inputs;
                      for (const Shape& shape : shapes) inputs.push_back(at::randn(shape).requires_grad_(backward));
                      return [=, visibility = span.visibility()](const ops::Backend& backend) {
                        const Tensor out = attend(backend, inputs[0], inputs[1], inputs[2], visibility, 0.05, {}, {});
                        if (backward) gradients_of(out, out.detach(), inputs);
                      };
                    }});
  }
}

void add_sparse_attention(std::vector<Row>& rows, int64_t heads, Span span) {
  add_attention(rows, concat("sparse, ", heads, " heads"), ops::sparse_attention, span,
                {{span.queries, heads, 512}, {span.queries, heads, 64}, {span.length, 576}}, heads * (576 + 512));
}

void add_flash_attention(std::vector<Row>& rows, int64_t heads, int64_t key_heads, int64_t width, Span span) {
  const Shape keys{span.length, key_heads, width};
  add_attention(rows, concat("flash, ", heads, " heads of ", width), ops::flash_attention, span,
                {{span.queries, heads, width}, keys, keys}, heads * 2 * width);
}

Row indexer(int64_t heads, Span span) {
  constexpr int64_t kWidth = 128;
  const Span all_keys{span.length, span.queries, span.length};
  return {concat("indexer, ", heads, " heads, ", span.name()), all_keys.pairs() * heads * kWidth, [=] {
            return [=, inputs = span.indexer_inputs(heads, kWidth)](const ops::Backend& backend) {
              ops::select_keys(backend, inputs, span.runs(), span.slots);
            };
          }};
}

// A token reads, corrects and writes each head's state once, and the backward pass has twice those matmuls.
Row delta_rule(int64_t tokens, int64_t heads) {
  constexpr int64_t kWidth = 128;
  return {
      concat("KDA, ", heads, " heads, ", tokens, " tokens, both passes"), 9 * tokens * heads * kWidth * kWidth, [=] {
        const Shape shape{tokens, heads, kWidth};
        const Tensors in{at::randn(shape), at::randn(shape) / kWidth, at::randn(shape), -at::rand(shape),
                         at::rand({tokens, heads, 1})};
        for (const Tensor& input : in) input.requires_grad_();
        return [=](const ops::Backend& backend) {
          const Tensor out = ops::recurrence(backend, {in[0], in[1], in[2], in[3], in[4]}, {{.rows = {0, tokens}}}).out;
          gradients_of(out, out.detach(), in);
        };
      }};
}

// The loss and the gradient of its input.
Row head(Layer layer) {
  return {concat("head and loss, ", layer.tokens, " x ", layer.inner, " to ", layer.outer),
          2 * layer.tokens * layer.inner * layer.outer, [=] {
            const Tensor x = (at::randn({layer.tokens, layer.inner}) / std::sqrt(layer.inner)).requires_grad_();
            const ops::Weight weight{matrix(layer.outer, layer.inner, layer.type)};
            const Tensor targets = at::randint(layer.outer, {layer.tokens}, at::kLong);
            return [=](const ops::Backend& backend) { ops::head_loss(backend, x, weight, {targets}); };
          }};
}

std::vector<Row> all_rows() {
  std::vector<Row> rows;
  add_matmuls(rows);
  add_sparse_attention(rows, 16, {2048, 256, 512});
  add_sparse_attention(rows, 16, {8192, 256, 512});
  add_sparse_attention(rows, 64, {32768, 64, 2048});
  add_flash_attention(rows, 16, 16, 256, {1024, 1024, 512});
  add_flash_attention(rows, 4, 4, 256, {4096, 1024, 2048});
  add_flash_attention(rows, 9, 3, 64, {700, 700, 700});
  rows.insert(rows.end(), {indexer(16, {2048, 1536, 512}), indexer(16, {8192, 512, 512}),
                           indexer(32, {32768, 96, 2048}), head({1365, 1024, 8192}), head({340, 576, 49152})});
  rows.push_back(delta_rule(512, 16));
  return rows;
}

void print_line(std::string_view name, const std::array<std::string, 3>& cells) {
  std::cout << "| " << std::left << std::setw(56) << name << std::right;
  for (const std::string& cell : cells) std::cout << " | " << std::setw(7) << cell;
  std::cout << " |\n" << std::flush;
}

void run(int64_t threads, std::string_view word) {
  ops::prepare_cpu(threads);
  const double peak = peak_gigaflops();
  std::cout << ops::kFloat32Kernels.describe() << ", a peak of " << fixed(peak, 0) << " GFLOP/s\n\n";
  print_line("kernel", {"GFLOP/s", "of peak", "reference"});
  print_line("---", {"---:", "---:", "---:"});
  for (const Row& row : all_rows()) {
    if (row.name.find(word) == std::string::npos) continue;
    const Work work = row.prepare();
    const double rate = gigaflops(row.multiply_adds, [&] { work({ops::Kernels::kFast, row.activations}); });
    print_line(row.name, {fixed(rate, 1), fixed(100 * rate / peak, 0) + "%",
                          fixed(gigaflops(row.multiply_adds, [&] { work(ops::kReferenceKernels); }), 1)});
  }
}

}  // namespace
}  // namespace gloam

int main(int argc, char** argv) {
  const int64_t threads = argc > 1 ? std::strtol(argv[1], nullptr, 10) : 1;
  if (threads < 1 || argc > 3) {
    std::cerr << "usage: gloam_kernel_benchmark [THREADS [WORD]]\n";
    return 2;
  }
  gloam::run(threads, argc > 2 ? argv[2] : "");
}
