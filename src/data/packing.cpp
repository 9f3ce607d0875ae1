#include "data/packing.h"

#include <algorithm>
#include <numeric>

namespace gloam {
namespace {

struct Rank {
  int64_t tokens = 0;
  std::vector<PassMembers> passes;
  std::vector<int64_t> pass_tokens;
};

}  // namespace

// Longest first: each sample goes to the rank with the fewest tokens, and there into the first pass with room.
std::vector<std::vector<PassMembers>> pack(std::span<const int64_t> lengths, int64_t ranks, int64_t most_tokens) {
  std::vector<int64_t> samples(lengths.size());
  std::iota(samples.begin(), samples.end(), 0);
  std::ranges::sort(samples, {}, [&](int64_t sample) { return std::pair(-lengths[sample], sample); });

  std::vector<Rank> loads(ranks);
  size_t most_passes = 0;
  for (const int64_t sample : samples) {
    Rank& rank = *std::ranges::min_element(loads, {}, &Rank::tokens);
    const auto has_room = [&](int64_t tokens) { return tokens + lengths[sample] <= most_tokens; };
    const size_t pass = std::ranges::find_if(rank.pass_tokens, has_room) - rank.pass_tokens.begin();
    if (pass == rank.passes.size()) {
      rank.passes.emplace_back();
      rank.pass_tokens.push_back(0);
    }
    rank.passes[pass].push_back(sample);
    rank.pass_tokens[pass] += lengths[sample];
    rank.tokens += lengths[sample];
    most_passes = std::max(most_passes, rank.passes.size());
  }

  std::vector<std::vector<PassMembers>> result;
  for (Rank& rank : loads) {
    rank.passes.resize(most_passes);
    for (PassMembers& members : rank.passes) std::ranges::sort(members);
    result.push_back(std::move(rank.passes));
  }
  return result;
}

}  // namespace gloam
