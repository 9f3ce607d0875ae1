#include "ops/gpu/coded_matmul.h"

#include <bit>

#include "base/text.h"
#include "device/gpu.h"
#include "kernels/cuda/coded_matmul.h"
#include "ops/gpu/proof.h"
#include "ops/gpu/views.h"
#include "ops/views.h"

namespace gloam::ops {
namespace {

namespace cuda = kernels::cuda;
using cuda::BFloat16;
using cuda::CodedMatmul;

// Both sides round the same sums to bfloat16, in another order.
constexpr double kTolerance = 0x1p-8;

// With more rows to a member, widening it once costs less than the 15% by which LibTorch's matmul is then faster.
constexpr int64_t kMostRowsToAMember = 2560;

// Whether it lies in memory as the kernel reads it, and is encoded as `first` is.
bool is_regular(const Stored& stack, const Stored& first) {
  return !stack.is_plain() && !stack.turned && !stack.encoding.nibbles.packs_outputs && !stack.zeros.defined() &&
         !stack.groups.defined() && stack.origin == std::array<int64_t, 2>{} && stack.values.is_contiguous() &&
         stack.scales.is_contiguous() && reinterpret_cast<uintptr_t>(stack.values.const_data_ptr()) % 16 == 0 &&
         stack.encoding == first.encoding && stack.shape() == first.shape() &&
         stack.scales.sizes() == first.scales.sizes() && stack.scales.scalar_type() == first.scales.scalar_type() &&
         stack.outer.defined() == first.outer.defined();
}

// The shift that takes an index below `extent` to its block, if there is one.
std::optional<int32_t> shift_for(int64_t block, int64_t extent) {
  if (block < extent && !std::has_single_bit(static_cast<uint64_t>(block))) return std::nullopt;
  return static_cast<int32_t>(std::bit_width(static_cast<uint64_t>(std::min(block, extent) - 1)));
}

std::optional<CodedMatmul> problem_of(const std::vector<Stored>& stacks, int64_t members, Direction direction) {
  const Stored& first = stacks.front();
  if (std::ssize(stacks) > CodedMatmul::kMostStacks ||
      !std::ranges::all_of(stacks, [&](const Stored& stack) { return is_regular(stack, first); })) {
    return std::nullopt;
  }
  const int64_t outer = first.shape()[0] / members;
  const int64_t inner = first.shape()[1];
  const auto row_shift = shift_for(first.encoding.block[0], outer);
  const auto column_shift = shift_for(first.encoding.block[1], inner);
  if (outer % CodedMatmul::kSideMultiple != 0 || inner % CodedMatmul::kSideMultiple != 0 || !row_shift ||
      !column_shift || first.encoding.block[1] < CodedMatmul::kCodesToAScale) {
    return std::nullopt;
  }
  const auto view = [](const Stored& stack) {
    return CodedMatmul::Stack{device_data<const uint8_t>(stack.values), stack.scales.const_data_ptr(),
                              device_data<const float>(stack.outer)};
  };
  const kernels::NibbleFormat& format = first.encoding.nibbles;
  const cuda::Code of_nibbles = format.floats ? cuda::Code::kFloat4 : cuda::Code::kInteger4;
  return CodedMatmul{
      .code = first.has_nibbles() ? of_nibbles : cuda::Code::kFloat8,
      .scale_element = first.has_nibbles() ? nibbles_view(first).scales.element : kernels::Element::kFloat32,
      .divides = format.divides,
      .inward = direction == Direction::kInward,
      .outer = static_cast<int32_t>(outer),
      .inner = static_cast<int32_t>(inner),
      .scale_rows = static_cast<int32_t>(first.scales.size(0) / members),
      .scale_columns = static_cast<int32_t>(first.scales.size(1)),
      .row_shift = *row_shift,
      .column_shift = *column_shift,
      .stack_count = static_cast<int32_t>(stacks.size()),
      .first = view(first),
      .second = view(stacks.back()),
      .multiprocessors = static_cast<int32_t>(gpu()->facts().multiprocessors)};
}

// A cuda::MemberRows after another. A group's parts are about equal, since each decodes the whole member.
Shape parts_of(const Groups& groups) {
  Shape fields;
  for (int64_t member = 0; member < groups.count(); ++member) {
    const Range rows = groups.rows(member);
    const int64_t units = ceil_div(rows.size(), CodedMatmul::kRowMultiple);
    const int64_t parts = ceil_div(rows.size(), CodedMatmul::kMostRows);
    for (int64_t index = 0; index < parts; ++index) {
      const Range own = share(units, parts, index);
      const int64_t begin = rows.begin + own.begin * CodedMatmul::kRowMultiple;
      fields.insert(fields.end(), {begin, std::min(own.size() * CodedMatmul::kRowMultiple, rows.end - begin), member});
    }
  }
  return fields;
}

Tensor launch(const CodedMatmul& sizes, const Tensor& x, const LowRankTerm& term, const Groups& groups) {
  CodedMatmul problem = sizes;
  const Tensor out = at::empty({x.size(0), problem.width()}, x.options());
  if (x.size(0) == 0) return out;
  const Tensor inputs = aligned_rows(x);
  const Tensor parts = index_tensor(parts_of(groups), x.device(), at::kInt);
  problem.rows = static_cast<int32_t>(x.size(0));
  problem.x = device_rows<const BFloat16>(inputs);
  problem.low_rank = device_rows<const BFloat16>(term.rows);
  problem.factors = device_data<const BFloat16>(term.factors);
  problem.rank = term.rows.defined() ? static_cast<int32_t>(term.rows.size(1)) : 0;
  problem.out = device_rows<BFloat16>(out);
  problem.parts = device_data<const cuda::MemberRows>(parts);
  problem.part_count = static_cast<int32_t>(parts.nbytes() / sizeof(cuda::MemberRows));
  gpu()->launch(problem);
  return out;
}

// A stack of `members` small matrices that are encoded as `like` is.
Stored noise_like(const Stored& like, int64_t members, const Shape& shape, uint64_t seed) {
  const Tensor values = proof_noise({members * shape[0], shape[1]}, at::kFloat, seed).cpu();
  const Shape counts = block_counts(shape, like.encoding.block);
  const Tensor scales = proof_noise({members * counts[0], counts[1]}, at::kFloat, seed + 1).cpu().abs() + 1;
  if (!like.has_nibbles()) {
    return Stored::float8_blocks(values.to(at::kFloat8_e4m3fn), scales, like.encoding.block).to(compute_device());
  }
  const at::ScalarType type = like.scales.scalar_type();
  Stored stack = Stored::nibbles(pack_nibbles(values.mul(1e3).to(at::kInt).bitwise_and(15)),
                                 (type == at::kByte ? scales + 125 : scales).to(type), like.encoding.block[1],
                                 like.encoding.nibbles);
  if (like.outer.defined()) stack.outer = at::arange(members, at::kFloat).unsqueeze(1) + 0.7;
  return stack.to(compute_device());
}

// Against the same weights in float32, with an adapter, an idle member, and the widest and the narrowest instruction.
double proof_error(const Stored& like, Direction direction) {
  constexpr int64_t kRank = 8;
  const Shape shape{CodedMatmul::kSideMultiple, int64_t{3} * CodedMatmul::kSideMultiple};
  const Groups groups{{CodedMatmul::kMostRows - 1, CodedMatmul::kMostRows - 1, CodedMatmul::kMostRows + 4}};
  const std::vector stacks{noise_like(like, groups.count(), shape, 0), noise_like(like, groups.count(), shape, 2)};
  const std::optional<CodedMatmul> problem = problem_of(stacks, groups.count(), direction);
  if (!problem || !gpu()->solves(*problem)) return 0;  // the kernel has been given up

  const bool inward = direction == Direction::kInward;
  const Tensor x = proof_noise({groups.ends.back(), problem->depth()}, at::kBFloat16, 4);
  const Shape factors = inward ? Shape{3, kRank, problem->width()} : Shape{3, problem->width(), kRank};
  const LowRankTerm term{proof_noise({x.size(0), kRank}, at::kBFloat16, 5), proof_noise(factors, at::kBFloat16, 6)};
  Tensors parts;
  for (int64_t member = 0; member < groups.count(); ++member) {
    const Tensor base = at::cat({to_bfloat16(stacks[0].member(member, 3)), to_bfloat16(stacks[1].member(member, 3))});
    const Tensor matrix = at::cat({base, term.factors[member]}, inward ? 0 : 1).to(at::kFloat);
    const Tensor rows = rows_of(at::cat({x, term.rows}, 1), groups.rows(member)).to(at::kFloat);
    parts.push_back(rows.mm(inward ? matrix : matrix.t()));
  }
  const Tensor right = at::cat(parts);
  return ((launch(*problem, x, term, groups) - right).norm() / right.norm()).item<double>();
}

}  // namespace

Tensor coded_matmul(const std::vector<Stored>& stacks, Direction direction, const Tensor& x, const LowRankTerm& term,
                    const Groups& groups) {
  const std::optional<CodedMatmul> problem = problem_of(stacks, groups.count(), direction);
  if (!problem || !gpu()->solves(*problem) || x.size(0) > kMostRowsToAMember * groups.count()) return {};
  const Stored& first = stacks.front();
  const std::string what =
      concat(problem->inward ? "the backward" : "the forward", " matmul of ", first.has_nibbles() ? "4-bit" : "FP8",
             " experts with scales of type ", first.scales.scalar_type());
  const bool is_proven = prove_once(what, [&] { return proof_error(first, direction); }, kTolerance);
  return is_proven && gpu()->solves(*problem) ? launch(*problem, x, term, groups) : Tensor();
}

}  // namespace gloam::ops
