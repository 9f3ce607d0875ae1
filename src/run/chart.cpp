#include "run/chart.h"

#include <cmath>
#include <iomanip>
#include <ranges>

#include "base/text.h"

namespace gloam {
namespace {

constexpr double kWidth = 480;
constexpr double kHeight = 240;
constexpr double kLeft = 58;
constexpr double kRight = kWidth - 22;
constexpr double kTop = 10;
constexpr double kBottom = kHeight - 24;
constexpr size_t kColours = 6;
constexpr size_t kMostDots = 40;

std::string short_number(double value) {
  if (std::abs(value) >= 1000 && std::abs(value) < 1e7) return grouped_digits(std::llround(value));
  return concat(std::setprecision(4), value);
}

// Maps values to pixels. Its ticks are 1, 2 or 5 times a power of ten apart.
struct Axis {
  double least;
  double most;
  double first_pixel;
  double last_pixel;
  bool is_log = false;  // the bounds are then logarithms, as the ticks are not

  std::string at(double value) const {
    if (is_log) value = std::log10(value);
    return fixed(std::lerp(first_pixel, last_pixel, (value - least) / (most - least)), 1);
  }

  double spacing() const {
    const double rough = (most - least) / 4;
    const double power = std::pow(10, std::floor(std::log10(rough)));
    for (const double factor : {1, 2, 5}) {
      if (rough <= 1.4 * factor * power) return factor * power;
    }
    return 10 * power;
  }

  std::vector<double> ticks(double gap) const {
    std::vector<double> values;
    const double first = std::ceil(least / gap - 1e-6);
    for (int count = 0; (first + count) * gap <= most + 1e-6 * gap; ++count) values.push_back((first + count) * gap);
    return values;
  }
};

// From the least value to the most.
Axis tight_axis(const std::vector<ChartLine>& lines, double unit) {
  Axis axis{HUGE_VAL, -HUGE_VAL, kBottom, kTop};
  for (const ChartLine& line : lines) {
    for (const Curve::Span& span : line.curve->spans()) {
      axis.least = std::min(axis.least, span.least / unit);
      axis.most = std::max(axis.most, span.most / unit);
    }
  }
  return axis;
}

Axis linear_axis(Axis axis) {
  if (axis.most - axis.least <= 0.01 * std::abs(axis.most)) {  // all but flat
    const double margin = std::max(0.05 * std::abs(axis.most), axis.most == 0 ? 1 : 1e-300);
    axis.least -= axis.least == 0 ? 0 : margin;
    axis.most += margin;
  }
  const double gap = axis.spacing();
  return {std::floor(axis.least / gap) * gap, std::ceil(axis.most / gap) * gap, kBottom, kTop};
}

// Within a factor of ten, the usual ticks serve. Beyond, they are 1, 2 and 5 times the powers of ten, or some of those.
std::vector<double> log_ticks(const Axis& axis) {
  const Axis values{std::pow(10, axis.least), std::pow(10, axis.most), 0, 0};
  const double decades = axis.most - axis.least;
  if (decades <= 1) return values.ticks(values.spacing());
  std::vector<double> ticks;
  for (const double exponent : Axis{std::floor(axis.least), axis.most, 0, 0}.ticks(std::ceil(decades / 6))) {
    for (const double factor : {1, 2, 5}) {
      const double value = factor * std::pow(10, exponent);
      if ((factor == 1 || decades < 3) && values.least <= value && value <= values.most) ticks.push_back(value);
    }
  }
  return ticks;
}

Axis log_axis(const Axis& tight) {
  const double margin = std::max(0.03 * std::log10(tight.most / tight.least), 0.01);
  return {std::log10(tight.least) - margin, std::log10(tight.most) + margin, kBottom, kTop, /*is_log=*/true};
}

std::string draw_axes(const Axis& x, const Axis& y) {
  std::string svg;
  for (const double value : y.is_log ? log_ticks(y) : y.ticks(y.spacing())) {
    svg += concat(R"(<path class="grid" d="M)", kLeft, " ", y.at(value), "H", kRight, R"("/><text class="y" x=")",
                  kLeft - 6, R"(" y=")", y.at(value), R"(">)", short_number(value), "</text>");
  }
  for (const double step : x.ticks(std::max(x.spacing(), 1.0))) {
    svg +=
        concat(R"(<text class="x" x=")", x.at(step), R"(" y=")", kHeight - 6, R"(">)", short_number(step), "</text>");
  }
  return svg;
}

// The band shows the least and the most of merged steps, so that no spike is hidden.
std::string draw_curve(const Curve& curve, const Axis& x, const Axis& y, double unit) {
  const auto point = [&](double step, double value) { return concat(x.at(step), ",", y.at(value / unit), " "); };
  std::string band;
  std::string line;
  std::string dots;
  for (const Curve::Span& span : curve.spans()) {
    band += point(span.step, span.most);
    line += point(span.step, span.value);
    if (curve.spans().size() > kMostDots) continue;
    dots +=
        concat(R"(<circle r="2.5" cx=")", x.at(span.step), R"(" cy=")", y.at(span.value / unit), R"("><title>step )",
               short_number(span.step), ": ", short_number(span.value / unit), "</title></circle>");
  }
  for (const Curve::Span& span : std::views::reverse(curve.spans())) band += point(span.step, span.least);
  return concat(R"(<polygon points=")", band, R"("/><polyline points=")", line, R"("/>)", dots);
}

}  // namespace

std::string escape_html(std::string_view text) {
  std::string safe;
  for (const char letter : text) {
    const bool is_markup = std::string_view("&<>\"'").find(letter) != std::string_view::npos;
    safe += is_markup ? concat("&#", static_cast<int>(letter), ";") : std::string(1, letter);
  }
  return safe;
}

std::string draw_chart(const std::string& title, const std::vector<ChartLine>& lines, int64_t steps,
                       const std::vector<Mark>& marks, double unit) {
  const Axis x{0, static_cast<double>(std::max<int64_t>(steps, 1)), kLeft, kRight};
  const auto colour = [](size_t index) { return concat(R"( class="line)", index % kColours, R"(">)"); };
  const auto draw = [&](const Axis& y, const char* kind) {
    std::string svg = concat(R"(<svg class=")", kind, R"(" role="img" aria-label=")", escape_html(title),
                             R"( by step" viewBox="0 0 )", kWidth, " ", kHeight, R"(">)", draw_axes(x, y));
    for (const Mark& mark : marks) {
      svg += concat(R"(<path class=")", mark.kind, R"(" d="M)", x.at(static_cast<double>(mark.step)), " ", kTop, "V",
                    kBottom, R"("/>)");
    }
    for (size_t index = 0; index < lines.size(); ++index) {
      svg += concat("<g", colour(index), draw_curve(*lines[index].curve, x, y, unit), "</g>");
    }
    return svg + "</svg>";
  };
  std::string html = concat("<figure><figcaption><h2>", escape_html(title), "</h2>");
  for (size_t index = 0; index < lines.size(); ++index) {
    html += concat("<span", colour(index), escape_html(lines[index].name), " ",
                   short_number(lines[index].curve->last() / unit), "</span>");
  }
  const Axis tight = tight_axis(lines, unit);
  const bool has_log = tight.least > 0;
  return concat(html, "</figcaption>", draw(linear_axis(tight), has_log ? "linear" : "only"),
                has_log ? draw(log_axis(tight), "log") : "", "</figure>\n");
}

}  // namespace gloam
