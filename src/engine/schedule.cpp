#include "engine/schedule.h"

namespace gloam {
namespace {

void add_forward(std::vector<Item>& items, int64_t pass, Range units) {
  for (int64_t unit = units.begin; unit < units.end; ++unit) items.push_back({pass, unit, false});
}

void add_backward(std::vector<Item>& items, int64_t pass, Range units) {
  for (int64_t unit = units.end - 1; unit >= units.begin; --unit) items.push_back({pass, unit, true});
}

}  // namespace

std::vector<Item> inference_schedule(int64_t passes, Range units) {
  std::vector<Item> items;
  for (int64_t pass = 0; pass < passes; ++pass) add_forward(items, pass, units);
  return items;
}

std::vector<Item> schedule_by_unit(int64_t passes, Range units, bool training, bool ends_with_head) {
  std::vector<Item> items;
  const int64_t turning = training && ends_with_head ? units.end - 1 : units.end;
  for (int64_t unit = units.begin; unit < units.end; ++unit) {
    for (int64_t pass = 0; pass < passes; ++pass) {
      items.push_back({pass, unit, false});
      if (unit == turning) items.push_back({pass, unit, true});
    }
  }
  for (int64_t unit = turning - 1; training && unit >= units.begin; --unit) {
    for (int64_t pass = 0; pass < passes; ++pass) items.push_back({pass, unit, true});
  }
  return items;
}

std::vector<Item> training_schedule(int64_t passes, Range units, int64_t later_stages) {
  std::vector<Item> items;
  for (int64_t pass = 0; pass < passes + later_stages; ++pass) {
    if (pass < passes) add_forward(items, pass, units);
    if (pass < later_stages) continue;
    add_backward(items, pass - later_stages, units);
    items.back().holds_gradients = pass + 1 < passes;
  }
  return items;
}

}  // namespace gloam
