#include "run/curves.h"

#include <cmath>

#include "base/text.h"

namespace gloam {
namespace {

constexpr size_t kMostSpans = 400;  // about one for each pixel of a chart

Curve::Span merged(const Curve::Span& left, const Curve::Span& right) {
  const double share = static_cast<double>(right.count) / static_cast<double>(left.count + right.count);
  return {std::lerp(left.step, right.step, share), std::lerp(left.value, right.value, share),
          std::min(left.least, right.least), std::max(left.most, right.most), left.count + right.count};
}

}  // namespace

std::vector<std::pair<std::string, double>> scalars_of(const Json& line) {
  std::vector<std::pair<std::string, double>> scalars;
  const auto add = [&](const std::string& name, const Json& value) {
    if (value.is_number() && std::isfinite(value.get<double>())) scalars.emplace_back(name, value);
  };
  const auto add_parts = [&](const std::string& prefix, const Json& value) {
    if (!value.is_object()) return;
    for (const auto& part : value.items()) add(prefix + part.key(), part.value());
  };
  if (line.contains("eval_set")) {
    const std::string name = "eval/" + line.value("eval_set", "");
    add(name, line.value("eval_loss", Json()));
    add(name + " objective", line.value("eval_objective", Json()));
    for (const auto& item : line.items()) {
      const std::string key = item.key().starts_with("eval_") ? item.key().substr(5) : "";
      if (key.empty() || key == "loss" || key == "objective" || key == "labelled_tokens") continue;
      add(concat("eval ", key, "/", line.value("eval_set", "")), item.value());
      add_parts(concat("eval ", key, "/", line.value("eval_set", ""), " "), item.value());
    }
  }
  if (!line.contains("loss")) return scalars;
  for (const auto& item : line.items()) {
    if (item.key() != "step") add("train/" + item.key(), item.value());
    add_parts(concat("train ", item.key(), "/"), item.value());
  }
  add("train/tokens_per_second", line.value("tokens", 0.0) / line.value("step_seconds", 0.0));
  return scalars;
}

void Curve::add(int64_t step, double value) {
  last_ = value;
  const Span point{static_cast<double>(step), value, value, value, 1};
  if (!spans_.empty() && spans_.back().count < span_count_) {
    spans_.back() = merged(spans_.back(), point);
    return;
  }
  if (spans_.size() == kMostSpans) {
    for (size_t pair = 0; pair < kMostSpans / 2; ++pair) spans_[pair] = merged(spans_[2 * pair], spans_[2 * pair + 1]);
    spans_.resize(kMostSpans / 2);
    span_count_ *= 2;
  }
  spans_.push_back(point);
}

}  // namespace gloam
