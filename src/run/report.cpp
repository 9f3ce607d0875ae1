#include "run/report.h"

#include "base/text.h"
#include "run/chart.h"

namespace gloam {
namespace {

struct Subject {
  std::string_view curve;
  std::string_view title;  // empty for one that is not drawn
  double unit = 1;
};

// In this order after the loss. Any other curve follows under its key.
constexpr auto kSubjects = std::to_array<Subject>({
    {"train/learning_rate", "Learning rate"},
    {"train/grad_norm", "Gradient norm"},
    {"train/tokens_per_second", "Tokens a second"},
    {"train/peak_memory_bytes", "Peak memory, GiB", 0x1p30},
    {"train/peak_device_memory_bytes", "Peak GPU memory, GiB", 0x1p30},
    {"train/max_attention_logit", "Peak attention logit"},
    {"train/max_expert_load", "Busiest expert's load over the mean"},
    {"train/loss", ""},
    {"train/tokens", ""},
    {"train/labelled_tokens", ""},
    {"train/step_seconds", ""},
});

constexpr std::string_view kHead = R"(<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>
:root { color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif; }
body { max-width: 1500px; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere; }
h1 { margin: 0; font-size: 1.5rem; }
h2 { margin: 0 auto 0 0; font-size: 1rem; }
main { display: grid; gap: 1rem; grid-template-columns: repeat(auto-fill, minmax(min(400px, 100%), 1fr)); }
figure, pre { margin: 0; padding: .8rem; border: 1px solid #8884; border-radius: 6px; }
figure { display: flex; flex-direction: column; justify-content: space-between; }
figcaption { display: flex; flex-wrap: wrap; gap: 0 1rem; }
body > h2 { margin: 1.5rem 0 .5rem; }
pre { white-space: pre-wrap; font-size: .85rem; }
text { fill: currentColor; opacity: .7; font-size: 11px; }
.x { text-anchor: middle; }
.y { text-anchor: end; dominant-baseline: middle; }
.grid { stroke: #8883; }
polyline { fill: none; stroke: currentColor; stroke-width: 1.5; stroke-linejoin: round; }
polygon { fill: currentColor; opacity: .2; }
circle { fill: currentColor; }
.line0 { color: #3f7fd9; } .line1 { color: #d9730d; } .line2 { color: #2a9d6a; }
.line3 { color: #c74f9b; } .line4 { color: #8a6fe0; } .line5 { color: #97822a; }
</style>
)";

}  // namespace

void Report::add(const Json& line) {
  step_ = line.value("step", step_);
  skipped_ += line.contains("skipped") ? 1 : 0;
  tokens_ += line.value("tokens", int64_t{0});
  seconds_ += line.value("step_seconds", 0.0);
  for (const auto& [name, value] : scalars_of(line)) curves_[name].add(step_, value);
}

std::string Report::charts() const {
  const auto short_name = [](const std::string& name) { return name.substr(name.find('/') + 1); };
  std::vector<ChartLine> losses;
  std::string others;
  if (curves_.contains("train/loss")) losses.push_back({"training", &curves_.at("train/loss")});
  for (const auto& [name, curve] : curves_) {
    if (name.starts_with("eval/")) {
      losses.push_back({short_name(name), &curve});
    } else if (std::ranges::count(kSubjects, name, &Subject::curve) == 0) {
      others += draw_chart(short_name(name), {{"last", &curve}}, step_, 1);
    }
  }
  std::string html = losses.empty() ? "" : draw_chart("Loss", losses, step_, 1);
  for (const Subject& subject : kSubjects) {
    const auto found = curves_.find(std::string(subject.curve));
    if (found == curves_.end() || subject.title.empty()) continue;
    html += draw_chart(std::string(subject.title), {{"last", &found->second}}, step_, subject.unit);
  }
  return html + others;
}

std::string Report::page(const std::string& title, const std::string& status, int64_t steps,
                         const std::string& recipe) const {
  return concat(kHead, "<title>", escape_html(title), "</title>\n<h1>", escape_html(title), "</h1>\n<p>",
                escape_html(status), ", after step ", grouped_digits(step_), " of ", grouped_digits(steps), ". ",
                counted(tokens_, "token"), " in ", human_duration(seconds_), " of steps.",
                skipped_ > 0 ? concat(" ", counted(skipped_, "step"), " changed nothing.") : "", "</p>\n<main>\n",
                charts(), "</main>\n<h2>Recipe</h2>\n<pre>", escape_html(recipe), "</pre>\n</html>\n");
}

}  // namespace gloam
