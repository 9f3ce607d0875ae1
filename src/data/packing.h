// Sharing a step's samples out among data-parallel ranks, and packing each rank's into micro-batches.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

namespace gloam {

// The samples of one micro-batch, as indices into the step's batch, ascending.
using MicroBatchMembers = std::vector<int64_t>;

// result[rank][micro-batch]. A micro-batch holds at most `most_tokens`, unless it is one longer sample. All ranks get
// the same number of micro-batches, some of them perhaps empty, so that their collectives meet.
using Packing = std::vector<std::vector<MicroBatchMembers>>;
Packing pack(std::span<const int64_t> lengths, int64_t ranks, int64_t most_tokens);

// The same with each group of so many consecutive samples in one micro-batch. Nothing, if that would overfill one, or
// leave a rank without work.
std::optional<Packing> pack_groups(std::span<const int64_t> lengths, int64_t group, int64_t ranks, int64_t most_tokens);

}  // namespace gloam
