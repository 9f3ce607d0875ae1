#include "engine/schedule.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace gloam {
namespace {

void add_forward(std::vector<Item>& items, int64_t micro_batch, Range units, int64_t variant = 0) {
  for (int64_t unit = units.begin; unit < units.end; ++unit) {
    items.push_back({micro_batch, unit, false, false, variant});
  }
}

void add_backward(std::vector<Item>& items, int64_t micro_batch, Range units) {
  for (int64_t unit = units.end - 1; unit >= units.begin; --unit) items.push_back({micro_batch, unit, true});
}

}  // namespace

std::vector<Item> inference_schedule(int64_t micro_batches, Range units) {
  std::vector<Item> items;
  for (int64_t micro_batch = 0; micro_batch < micro_batches; ++micro_batch) add_forward(items, micro_batch, units);
  return items;
}

std::vector<Item> variants_schedule(int64_t micro_batches, Range units, std::span<const int64_t> first_units) {
  std::vector<int64_t> variants(first_units.size() - 1);
  std::iota(variants.begin(), variants.end(), 1);  // NOLINT(modernize-use-ranges): ranges::iota is C++23
  std::ranges::stable_sort(variants, {}, [&](int64_t variant) { return first_units[variant]; });
  std::vector<Item> items;
  for (int64_t micro_batch = 0; micro_batch < micro_batches; ++micro_batch) {
    int64_t reached = units.begin;  // by variant 0
    for (const int64_t variant : variants) {
      if (first_units[variant] >= units.end) break;
      const int64_t first = std::max(first_units[variant], units.begin);
      add_forward(items, micro_batch, {std::exchange(reached, first), first});
      add_forward(items, micro_batch, {first, units.end}, variant);
    }
    add_forward(items, micro_batch, {reached, units.end});
  }
  return items;
}

std::vector<Item> schedule_by_unit(int64_t micro_batches, Range units, bool training, bool ends_with_head) {
  std::vector<Item> items;
  const int64_t turning = training && ends_with_head ? units.end - 1 : units.end;
  for (int64_t unit = units.begin; unit < units.end; ++unit) {
    for (int64_t micro_batch = 0; micro_batch < micro_batches; ++micro_batch) {
      items.push_back({micro_batch, unit, false});
      if (unit == turning) items.push_back({micro_batch, unit, true});
    }
  }
  for (int64_t unit = turning - 1; training && unit >= units.begin; --unit) {
    for (int64_t micro_batch = 0; micro_batch < micro_batches; ++micro_batch) {
      items.push_back({micro_batch, unit, true});
    }
  }
  return items;
}

std::vector<Item> training_schedule(int64_t micro_batches, Range units, int64_t later_stages) {
  std::vector<Item> items;
  for (int64_t micro_batch = 0; micro_batch < micro_batches + later_stages; ++micro_batch) {
    if (micro_batch < micro_batches) add_forward(items, micro_batch, units);
    if (micro_batch < later_stages) continue;
    add_backward(items, micro_batch - later_stages, units);
    items.back().holds_gradients = micro_batch + 1 < micro_batches;
  }
  return items;
}

}  // namespace gloam
