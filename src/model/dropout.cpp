#include "model/dropout.h"

#include "base/error.h"
#include "base/random.h"
#include "device/gpu.h"

namespace gloam {
namespace {

// Two products of such seeds have a sum that fits int32.
constexpr uint64_t kSeedMask = (1U << 15U) - 1;
constexpr int64_t kLevels = 1U << 16U;

}  // namespace

Tensor dropout_seeds(uint64_t seed, std::span<const int64_t> identities) {
  const Tensor seeds = at::empty({std::ssize(identities), 2}, at::kInt);
  auto* next = seeds.data_ptr<int32_t>();
  for (const int64_t identity : identities) {
    const uint64_t bits = derive(seed, static_cast<uint64_t>(identity));
    *next++ = static_cast<int32_t>(bits & kSeedMask);
    *next++ = static_cast<int32_t>((bits >> 32U) & kSeedMask);
  }
  return upload(seeds, compute_device());
}

// The low half of the seeds' dot product is close to uniform, and independent between any two elements.
Tensor dropped(const Tensor& x, double rate, const Tensor& token_seeds, const Tensor& channel_seeds) {
  const Tensors of_token = token_seeds.unsqueeze(2).unbind(1);
  const Tensors of_channel = channel_seeds.t().contiguous().unbind(0);
  const Tensor levels = (of_token[0] * of_channel[0]).addcmul_(of_token[1], of_channel[1]).bitwise_and_(kLevels - 1);
  return x.masked_fill(levels < std::llround(rate * kLevels), 0);
}

Tensor DropoutTokens::of_input(const Tensor& x) const {
  if (x.size(0) == seeds.size(0)) return seeds;
  require(x.size(0) == own.size(), "dropout: ", x.size(0), " rows are not those of the tokens in force");
  return rows_of(seeds, own);
}

}  // namespace gloam
