#include "data/packing.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace gloam {
namespace {

struct Rank {
  int64_t tokens = 0;
  std::vector<MicroBatchMembers> micro_batches;
  std::vector<int64_t> micro_batch_tokens;
};

}  // namespace

// Longest first: each sample goes to the rank with the fewest tokens, and there into the first micro-batch with room.
Packing pack(std::span<const int64_t> lengths, int64_t ranks, int64_t most_tokens) {
  std::vector<int64_t> samples(lengths.size());
  std::iota(samples.begin(), samples.end(), 0);
  std::ranges::sort(samples, {}, [&](int64_t sample) { return std::pair(-lengths[sample], sample); });

  std::vector<Rank> loads(ranks);
  size_t most_micro_batches = 0;
  for (const int64_t sample : samples) {
    Rank& rank = *std::ranges::min_element(loads, {}, &Rank::tokens);
    const auto has_room = [&](int64_t tokens) { return tokens + lengths[sample] <= most_tokens; };
    const size_t micro_batch =
        std::ranges::find_if(rank.micro_batch_tokens, has_room) - rank.micro_batch_tokens.begin();
    if (micro_batch == rank.micro_batches.size()) {
      rank.micro_batches.emplace_back();
      rank.micro_batch_tokens.push_back(0);
    }
    rank.micro_batches[micro_batch].push_back(sample);
    rank.micro_batch_tokens[micro_batch] += lengths[sample];
    rank.tokens += lengths[sample];
    most_micro_batches = std::max(most_micro_batches, rank.micro_batches.size());
  }

  Packing result;
  for (Rank& rank : loads) {
    rank.micro_batches.resize(most_micro_batches);
    for (MicroBatchMembers& members : rank.micro_batches) std::ranges::sort(members);
    result.push_back(std::move(rank.micro_batches));
  }
  return result;
}

std::optional<Packing> pack_groups(std::span<const int64_t> lengths, int64_t group, int64_t ranks,
                                   int64_t most_tokens) {
  std::vector<int64_t> sums(lengths.size() / group);
  for (size_t sample = 0; sample < lengths.size(); ++sample) sums[sample / group] += lengths[sample];
  if (group > 1 && (std::ssize(sums) < ranks || std::ranges::max(sums) > most_tokens)) return std::nullopt;
  Packing packing = pack(sums, ranks, most_tokens);
  for (std::vector<MicroBatchMembers>& of_rank : packing) {
    for (MicroBatchMembers& members : of_rank) {
      for (const int64_t index : std::exchange(members, {})) {
        for (int64_t sample = index * group; sample < (index + 1) * group; ++sample) members.push_back(sample);
      }
    }
  }
  return packing;
}

}  // namespace gloam
