// Prints the rate of each GPU kernel at the published models' sizes, beside what the card reaches on a plain matmul
// and a plain copy. An argument keeps only the rows that contain it.
#include <iomanip>
#include <iostream>

#include "base/clock.h"
#include "base/text.h"
#include "device/gpu.h"
#include "ops/attention.h"
#include "ops/backend.h"
#include "ops/gpu/operands.h"
#include "ops/linear.h"
#include "ops/recurrence.h"
#include "ops/streams.h"
#include "ops/top_k.h"
#include "parallel/differentiable.h"

namespace gloam {
namespace {

constexpr int64_t kQueries = 8192;
constexpr int64_t kSlots = 2048;
constexpr int kRounds = 5;
constexpr int kCallsInRound = 4;

Tensor noise(const Shape& shape, at::ScalarType type = at::kBFloat16) {
  return at::randn(shape, at::device(compute_device()).dtype(type));
}

void wait_for_gpu() { noise({1}).item<float>(); }

double median_seconds(const std::function<void()>& work) {
  work();
  std::vector<double> times;
  for (int round = 0; round < kRounds; ++round) {
    wait_for_gpu();
    const Stopwatch clock;
    for (int call = 0; call < kCallsInRound; ++call) work();
    wait_for_gpu();
    times.push_back(clock.seconds() / kCallsInRound);
  }
  std::ranges::sort(times);
  return times[kRounds / 2];
}

class Table {
 public:
  explicit Table(std::string filter) : filter_(std::move(filter)) {}

  bool wants(const std::string& name) const { return name.find(filter_) != std::string::npos; }

  static void row(const std::string& name, double seconds, double amount, const char* unit) {
    std::cout << std::left << std::setw(64) << name << std::right << std::setw(9) << fixed(seconds * 1e3, 2) << " ms"
              << std::setw(9) << fixed(amount / seconds, 1) << ' ' << unit << '\n'
              << std::flush;
  }

  // The backward pass is timed as both passes less the forward one.
  static void both_passes(const std::string& name, const std::function<Tensor()>& forward, const Tensors& inputs,
                          std::pair<double, double> amounts, const char* unit) {
    for (const Tensor& input : inputs) input.requires_grad_();
    const Tensor gradient = at::randn_like(forward());
    const double forward_seconds = median_seconds(forward);
    row(name + ", forward", forward_seconds, amounts.first, unit);
    row(name + ", backward", median_seconds([&] { gradients_of(forward(), gradient, inputs); }) - forward_seconds,
        amounts.second, unit);
  }

 private:
  std::string filter_;
};

void ceilings(const Table& table) {
  if (!table.wants("plain")) return;
  const Tensor square = noise({kQueries, kQueries});
  Table::row("plain matmul", median_seconds([&] { square.mm(square.t()); }), 2e-12 * std::pow(kQueries, 3), "TFLOP/s");
  const Tensor copy = at::empty_like(square);
  Table::row("plain copy", median_seconds([&] { copy.copy_(square); }), 2e-9 * static_cast<double>(square.nbytes()),
             "GB/s");
}

// The last kQueries queries of a sample, which select keys at random. Only the pairs that are attended to count.
void sparse_attention(const Table& table, int64_t length, int64_t heads, int64_t rope_width) {
  const std::string name = concat("sparse attention, ", heads, " x (512 + ", rope_width, "), ", length, " keys");
  if (!table.wants(name)) return;
  const ops::Run run{{0, kQueries}, length - kQueries, 0};
  const Tensor own = at::arange(run.position, length, at::device(compute_device())).unsqueeze(1);
  const Tensor ahead = at::arange(length, own.options()) > own;
  const Tensor best = std::get<0>(
      std::get<1>(noise({kQueries, length}, at::kFloat).masked_fill_(ahead, -INFINITY).topk(kSlots)).sort(1));
  const ops::Visibility visibility{{run}, best.masked_fill(best > own, -1).to(at::kInt)};
  const double pairs = 2e-12 * static_cast<double>(heads) * (visibility.selection >= 0).sum().item<double>();
  const Tensors inputs{noise({kQueries, heads, 512}), noise({kQueries, heads, rope_width}),
                       noise({length, 512 + rope_width})};
  const auto width = static_cast<double>(512 + rope_width);
  Table::both_passes(
      name,
      [&] { return ops::sparse_attention(ops::kBFloat16Kernels, inputs[0], inputs[1], inputs[2], visibility, 0.06); },
      inputs, {pairs * (width + 512), pairs * (3 * width + 2 * 512)}, "TFLOP/s");
}

// Two samples. The backward pass counts the five matmuls that it cannot avoid, of the seven that it does.
void flash_attention(const Table& table, int64_t heads, int64_t key_heads, int64_t width) {
  constexpr int64_t kLength = kQueries / 2;
  const std::string name = concat("flash attention, ", heads, " x ", width, ", 2 x ", kLength, " keys");
  if (!table.wants(name)) return;
  const ops::Visibility visibility{{{{0, kLength}, 0, 0}, {{kLength, kQueries}, 0, kLength}}};
  const Tensors inputs{noise({kQueries, heads, width}), noise({kQueries, key_heads, width}),
                       noise({kQueries, key_heads, width})};
  const double matmul = 2e-12 * static_cast<double>(kLength * (kLength + 1) * heads * width);
  Table::both_passes(
      name,
      [&] { return ops::flash_attention(ops::kBFloat16Kernels, inputs[0], inputs[1], inputs[2], visibility, 0.06); },
      inputs, {2 * matmul, 5 * matmul}, "TFLOP/s");
}

// The gate and up projections of GLM-5.2's experts, with uneven loads of about `rows`.
void experts(const Table& table, bool four_bits, int64_t members, int64_t rows) {
  constexpr int64_t kOuter = 2048;
  constexpr int64_t kInner = 6144;
  const std::string name = concat(four_bits ? "NVFP4" : "FP8", " experts, ", members, " with ", rows, " rows each");
  if (!table.wants(name)) return;
  const auto stack = [&] {
    const int64_t outputs = members * kOuter;
    if (!four_bits) {
      return Stored::float8_blocks(noise({outputs, kInner}).to(at::kFloat8_e4m3fn),
                                   noise({outputs / 128, kInner / 128}, at::kFloat), {128, 128});
    }
    const Tensor words =
        at::randint(INT32_MIN, INT32_MAX, {outputs, kInner / 8}, at::device(compute_device()).dtype(at::kInt));
    return Stored::nibbles(words, noise({outputs, kInner / 16}).to(at::kFloat8_e4m3fn), 16, {.floats = true});
  };
  const std::vector<ops::Weight> stacks{{stack()}, {stack()}};
  Shape counts;
  for (int64_t member = 0; member < members; ++member) counts.push_back(rows + (member % 8 * 2 - 7) * rows / 32);
  const Tensor x = noise({c10::sum_integers(counts), kInner});
  Table::row(name, median_seconds([&] { ops::stacked_linear(ops::kBFloat16Kernels, x, stacks, counts); }),
             4e-12 * static_cast<double>(x.numel() * kOuter), "TFLOP/s");
}

void indexer(const Table& table, int64_t length) {
  const std::string name = concat("indexer's scores and top-k, 32 x 128, ", length, " keys");
  if (!table.wants(name)) return;
  const ops::IndexerInputs inputs{noise({kQueries, 32, 128}), noise({kQueries, 32}, at::kFloat), noise({length, 128})};
  const int64_t pairs = kQueries * (2 * length - kQueries + 1) / 2;
  Table::row(name, median_seconds([&] {
               ops::select_keys(ops::kBFloat16Kernels, inputs, {{{0, kQueries}, length - kQueries, 0}}, kSlots);
             }),
             2e-12 * static_cast<double>(pairs * 32 * 128), "TFLOP/s");
}

void delta_rule(const Table& table) {
  const std::string name = "KDA, 64 x 128";
  if (!table.wants(name)) return;
  const Shape shape{kQueries, 64, 128};
  const Tensors inputs{noise(shape) / 11, noise(shape) / 12, noise(shape), -noise(shape, at::kFloat).abs() / 8,
                       noise({kQueries, 64, 1}, at::kFloat).sigmoid()};
  const auto forward = [&] {
    return ops::recurrence(ops::kBFloat16Kernels, {inputs[0], inputs[1], inputs[2], inputs[3], inputs[4]},
                           {{{0, kQueries}, 0, 0}})
        .out;
  };
  Table::both_passes(name, forward, inputs, {kQueries * 1e-6, kQueries * 1e-6}, "million tokens/s");
}

// In the bytes of streams that are read and written.
void streams(const Table& table) {
  const std::string name = "mixing 4 + 1 streams of 4096";
  if (!table.wants(name)) return;
  const Tensors inputs{noise({kQueries, 4, 4096}), noise({kQueries, 4096}), noise({kQueries, 4, 5}, at::kFloat)};
  const double stream = 1e-9 * static_cast<double>(inputs[1].nbytes());
  Table::both_passes(
      name, [&] { return ops::Streams(ops::kBFloat16Kernels, inputs[0]).mix(inputs[1], inputs[2]); }, inputs,
      {9 * stream, 14 * stream}, "GB/s");
}

void dequantization(const Table& table) {
  const std::string name = "FP8 to bfloat16, 6144 x 16384";
  if (!table.wants(name)) return;
  const Stored matrix =
      Stored::float8_blocks(noise({6144, 16384}).to(at::kFloat8_e4m3fn), noise({48, 128}, at::kFloat), {128, 128});
  Table::row(name, median_seconds([&] { ops::to_bfloat16(matrix); }), 3e-9 * static_cast<double>(matrix.values.numel()),
             "GB/s");
}

void run(const Table& table) {
  open_gpu(0);
  std::cout << ops::kBFloat16Kernels.describe() << ", " << kQueries << " queries, top-" << kSlots << "\n\n";
  ceilings(table);
  for (const int64_t length : {8192, 32768, 131072}) sparse_attention(table, length, 64, 64);
  sparse_attention(table, 8192, 64, 0);
  sparse_attention(table, 8192, 8, 64);
  flash_attention(table, 32, 8, 128);
  flash_attention(table, 20, 20, 256);
  for (const bool four_bits : {false, true}) {
    experts(table, four_bits, 128, 256);
    experts(table, four_bits, 32, 2048);
  }
  for (const int64_t length : {8192, 32768, 131072}) indexer(table, length);
  delta_rule(table);
  streams(table);
  dequantization(table);
}

}  // namespace
}  // namespace gloam

int main(int count, char** arguments) try {
  gloam::run(gloam::Table(count > 1 ? arguments[1] : ""));
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
