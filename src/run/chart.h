// A line chart over a run's steps, as HTML with inline SVG.
#pragma once

#include "run/curves.h"

namespace gloam {

// Text, made safe to stand in an element or an attribute.
std::string escape_html(std::string_view text);

struct ChartLine {
  std::string name;
  const Curve* curve;
};

// An upright line at a step.
struct Mark {
  std::string_view kind;  // its CSS class
  int64_t step;
  std::string_view label;
};

// Values are divided by `unit`. Line N has the CSS class `lineN`, modulo six. If all values are positive, the chart is
// drawn twice, with the classes `linear` and `log`.
std::string draw_chart(const std::string& title, const std::vector<ChartLine>& lines, int64_t steps,
                       const std::vector<Mark>& marks, double unit);

}  // namespace gloam
