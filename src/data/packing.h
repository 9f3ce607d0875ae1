// Sharing a step's samples out among data-parallel ranks, and packing each rank's into passes.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace gloam {

// The samples of one pass, as indices into the step's batch, ascending.
using PassMembers = std::vector<int64_t>;

// result[rank][pass]. A pass holds at most `most_tokens`, unless it is one longer sample. All ranks get the same number
// of passes, some of them perhaps empty, so that their collectives meet.
std::vector<std::vector<PassMembers>> pack(std::span<const int64_t> lengths, int64_t ranks, int64_t most_tokens);

}  // namespace gloam
