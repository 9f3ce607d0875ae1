#include "ops/gpu/groups.h"

#include "device/gpu.h"
#include "ops/gpu/views.h"

namespace gloam::ops {
namespace {

constexpr int64_t kMostGroups = 1023;  // of LibTorch's grouped matmul

// On other cards LibTorch would loop over the groups too, but only after reading their ends back from the device.
bool takes_one_launch(const Groups& groups, int64_t width, int64_t other_width) {
  const int generation = gpu()->facts().card.capability / 10;
  return (generation == 9 || generation == 10) && groups.count() <= kMostGroups && width % kGroupAlignment == 0 &&
         other_width % kGroupAlignment == 0;
}

void add_member(Slab& slab, int64_t member, int64_t rows) {
  slab.listed.push_back(member);
  slab.rows.end += rows;
  slab.groups.ends.push_back(slab.rows.size());
}

// In one copy.
void upload_tables(const std::vector<std::pair<const Shape*, Tensor*>>& tables, at::Device device) {
  Shape joined;
  Shape sizes;
  for (const auto& [table, place] : tables) {
    joined.insert(joined.end(), table->begin(), table->end());
    sizes.push_back(std::ssize(*table));
  }
  const Tensors uploaded = index_tensor(joined, device, at::kInt).split_with_sizes(sizes);
  for (size_t index = 0; index < tables.size(); ++index) *tables[index].second = uploaded[index];
}

}  // namespace

Tensor grouped_mm(const Tensor& left, const Tensor& right, const Groups& groups) {
  if (left.size(0) > 0 && takes_one_launch(groups, right.size(1), right.size(2))) {
    return at::_grouped_mm(aligned_rows(left), right, groups.on_device);
  }
  const Tensor out = at::empty({left.size(0), right.size(2)}, left.options());
  for (int64_t group = 0; group < groups.count(); ++group) {
    Tensor own = rows_of(out, groups.rows(group));
    if (own.size(0) > 0) at::mm_out(own, rows_of(left, groups.rows(group)), right[group]);
  }
  return out;
}

Tensor correlate_groups(const Tensor& left, const Tensor& right, const Groups& groups) {
  if (takes_one_launch(groups, left.size(1), right.size(1))) {
    return at::_grouped_mm(aligned_rows(left).t(), aligned_rows(right), groups.on_device);
  }
  const Tensor out = at::empty({groups.count(), left.size(1), right.size(1)}, left.options());
  for (int64_t group = 0; group < groups.count(); ++group) {
    Tensor own = out[group];
    at::mm_out(own, rows_of(left, groups.rows(group)).t(), rows_of(right, groups.rows(group)));
  }
  return out;
}

Grouping::Grouping(const std::vector<int64_t>& counts, at::Device device) {
  for (int64_t member = 0; member < std::ssize(counts); ++member) {
    if (counts[member] > 0) add_member(busy, member, counts[member]);
    all.ends.push_back(busy.rows.end);
  }
  upload_tables({{&all.ends, &all.on_device},
                 {&busy.listed, &busy.listed_on_device},
                 {&busy.groups.ends, &busy.groups.on_device}},
                device);
}

std::vector<Slab> Grouping::slabs(int64_t most_members) const {
  const std::vector<Range> parts = pieces({0, busy.groups.count()}, std::clamp<int64_t>(most_members, 1, kMostGroups));
  if (parts.size() <= 1) return std::vector<Slab>(parts.size(), busy);
  std::vector<Slab> slabs(parts.size());
  std::vector<std::pair<const Shape*, Tensor*>> tables;
  for (size_t index = 0; index < parts.size(); ++index) {
    const Range part = parts[index];
    Slab& slab = slabs[index];
    slab.rows.begin = slab.rows.end = busy.groups.rows(part.begin).begin;
    for (int64_t group = part.begin; group < part.end; ++group) {
      add_member(slab, busy.listed[group], busy.groups.rows(group).size());
    }
    slab.listed_on_device = rows_of(busy.listed_on_device, part);
    tables.emplace_back(&slab.groups.ends, &slab.groups.on_device);
  }
  upload_tables(tables, all.on_device.device());
  return slabs;
}

}  // namespace gloam::ops
