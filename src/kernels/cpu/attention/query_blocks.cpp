#include "kernels/cpu/attention/query_blocks.h"

#include "kernels/cpu/simd.h"
#include "kernels/cpu/threads.h"

namespace gloam::kernels {
namespace {

int64_t scores_of(const Run& block, int64_t keys) { return keys * round_up(block.rows.size(), kPadding); }

void list_selected(const Run& block, const Selection& selection, BlockKeys& selected) {
  std::vector<uint64_t> visible(block.reach());
  for (int64_t query = 0; query < block.rows.size(); ++query) {
    const uint64_t bit = uint64_t{1} << query;
    for (const int32_t position : selection.of(block.rows.begin + query)) visible[position] |= bit;
  }
  for (int32_t position = 0; position < block.reach(); ++position) {
    if (visible[position] == 0) continue;
    selected.positions.push_back(position);
    selected.visible.push_back(visible[position]);
  }
}

}  // namespace

int64_t kept_flash_scores(std::span<const Run> runs) { return QueryBlocks({runs, {}}).scores_of_a_head(); }

QueryBlocks::QueryBlocks(const Visibility& visibility) : selects_(visibility.selection) {
  const std::vector<Run> blocks = blocks_of(visibility.runs, kBlockQueries);
  for (const Run& block : blocks) {
    blocks_[block.rows.begin].first_score = scores_;
    scores_ += scores_of(block, block.reach());
  }
  if (!selects_) return;
  parallel_for(std::ssize(blocks), [&](int64_t index) {
    list_selected(blocks[index], visibility.selection, blocks_.at(blocks[index].rows.begin));
  });
}

void QueryBlocks::list_keys(const Run& block, Range positions, BlockKeys& listed) const {
  const BlockKeys& all = blocks_.at(block.rows.begin);
  const auto slot_of = [&](int64_t position) {
    return selects_ ? std::ranges::lower_bound(all.positions, position) - all.positions.begin()
                    : std::min(position, block.reach());
  };
  const Range slots{slot_of(positions.begin), slot_of(positions.end)};
  listed.first_score = all.first_score + scores_of(block, slots.begin);
  listed.positions.resize(slots.size());
  listed.visible.resize(slots.size());
  for (int64_t slot = slots.begin; slot < slots.end; ++slot) {
    const int64_t position = selects_ ? all.positions[slot] : slot;
    listed.positions[slot - slots.begin] = static_cast<int32_t>(position - positions.begin);
    listed.visible[slot - slots.begin] =
        selects_ ? all.visible[slot] : ~uint64_t{0} << std::max<int64_t>(position - block.position, 0);
  }
}

}  // namespace gloam::kernels
