#include "run/report.h"

#include <algorithm>
#include <set>

#include "base/printable.h"
#include "base/text.h"

namespace gloam {
namespace {

struct Subject {
  std::string_view key;
  std::string_view title;  // empty for one that is not drawn
  double unit = 1;
};

constexpr size_t kMostStepsWithAnswers = 4;

// In this order. Any other curve follows under its key.
constexpr auto kSubjects = std::to_array<Subject>({
    {"reward", "Reward"},
    {"teacher_kl", "KL divergence from the teacher"},
    {"loss", "Loss"},
    {"token_accuracy", "Token accuracy"},
    {"accuracy", "Accuracy"},
    {"margin", "Margin"},
    {"answer_tokens", "Tokens in an answer"},
    {"cut_share", "Share of answers cut"},
    {"clipped_share", "Share of tokens clipped"},
    {"sampler_gap", "Gap to the sampler"},
    {"learning_rate", "Learning rate"},
    {"grad_norm", "Gradient norm"},
    {"tokens_per_second", "Tokens a second"},
    {"peak_memory_bytes", "Peak memory, GiB", 0x1p30},
    {"peak_device_memory_bytes", "Peak GPU memory, GiB", 0x1p30},
    {"max_attention_logit", "Peak attention logit"},
    {"max_expert_load", "Busiest expert's load over the mean"},
    {"loss_by_dataset", "Held-out loss by dataset"},
    {"loss_by_position", "Held-out loss by position"},
    {"mtp_loss", "MTP loss"},
    {"indexer_loss", "Indexer loss"},
    {"indexer_recall", "Indexer recall by layer"},
    {"tokens_by_dataset", "Tokens taken from each dataset"},
    {"epoch", ""},
    {"tokens", ""},
    {"total_tokens", ""},
    {"labelled_tokens", ""},
    {"step_seconds", ""},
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
table { width: 100%; border-collapse: collapse; }
th, td { padding: .4rem .8rem .4rem 0; border-top: 1px solid #8884; text-align: left; vertical-align: top; }
th, .number { white-space: nowrap; }
td, pre { white-space: pre-wrap; font-size: .85rem; }
text { fill: currentColor; opacity: .7; font-size: 11px; }
.x { text-anchor: middle; }
.y { text-anchor: end; dominant-baseline: middle; }
.grid { stroke: #8883; }
.phase { stroke: #888; stroke-dasharray: 3; }
.resume { stroke: #888; stroke-dasharray: 1 3; stroke-width: 2; }
.best { stroke: #2a9d6a; }
.key { width: 26px; height: 10px; }
label { margin-right: 1.5rem; cursor: pointer; }
main { margin-top: 1rem; }
.log, #log:checked ~ main .linear { display: none; }
#log:checked ~ main .log { display: block; }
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
  if (line.contains("continued_from")) phases_.push_back(line);
  if (line.contains("eval_set")) rank(line);
  if (!line.contains("answers")) return;
  if (answers_.size() == kMostStepsWithAnswers) answers_.erase(answers_.begin() + 1);
  answers_.emplace_back(step_, line["answers"]);
}

void Report::rank(const Json& evaluation) {
  if (first_set_.empty()) first_set_ = evaluation.value("eval_set", "");
  if (evaluation["eval_set"] != first_set_) return;
  for (const std::string_view key : {"eval_reward", "eval_teacher_kl", "eval_loss"}) {
    if (!evaluation.contains(key) || !evaluation[key].is_number()) continue;
    const std::pair ranked((key == "eval_reward" ? -1 : 1) * evaluation[key].get<double>(), step_);
    best_ = std::min(best_.value_or(ranked), ranked);
    return;
  }
}

std::optional<int64_t> Report::best_step() const {
  if (kept_best_ > 0) return kept_best_;
  return best_ ? std::optional(best_->second) : std::nullopt;
}

std::vector<Mark> Report::marks() const {
  std::vector<Mark> marks;
  marks.reserve(phases_.size() + resumes_.size() + 1);
  for (const Json& phase : phases_) marks.push_back({"phase", phase.value("step", 0), "A phase begins after"});
  for (const int64_t step : resumes_) marks.push_back({"resume", step, "Resumed after"});
  if (const std::optional<int64_t> step = best_step()) marks.push_back({"best", *step, "Best at"});
  return marks;
}

// The switch must come just before the charts, which the style sheet reaches from it.
std::string Report::legend() const {
  std::map<std::string_view, std::pair<std::string_view, std::vector<std::string>>> kinds;
  for (const Mark& mark : marks()) {
    kinds[mark.kind].first = mark.label;
    kinds[mark.kind].second.push_back(grouped_digits(mark.step));
  }
  std::string html = R"(<input type="checkbox" id="log"> <label for="log">Log scale</label>)";
  for (const auto& [kind, listed] : kinds) {
    html += concat(R"( <svg class="key"><path class=")", kind, R"(" d="M2 5H24"/></svg> )", listed.first,
                   listed.second.size() > 1 ? " steps " : " step ", list_some(listed.second), ".");
  }
  return html + "\n";
}

// A metric of training shares its chart with the same one of each set, and so do its parts.
std::string Report::chart(const std::string& key, std::string_view title, double unit) const {
  std::vector<ChartLine> lines;
  for (const std::string& prefix : {concat("train ", key, "/"), key == "loss" ? "eval/" : concat("eval ", key, "/")}) {
    const auto first = std::ssize(lines);
    for (const auto& [name, curve] : curves_) {
      if (name.starts_with(prefix)) lines.push_back({name.substr(prefix.size()), &curve});
    }
    // Numbers in names then ascend.
    std::stable_sort(lines.begin() + first, lines.end(),
                     [](const auto& a, const auto& b) { return a.name.size() < b.name.size(); });
  }
  if (const auto own = curves_.find("train/" + key); own != curves_.end()) {
    lines.insert(lines.begin(), {lines.empty() && key != "loss" ? "last" : "training", &own->second});
  }
  return lines.empty() || title.empty() ? "" : draw_chart(std::string(title), lines, step_, marks(), unit);
}

std::string Report::charts() const {
  std::string html;
  for (const Subject& subject : kSubjects) html += chart(std::string(subject.key), subject.title, subject.unit);
  std::set<std::string> others;
  for (const auto& [name, curve] : curves_) {
    const std::string rest = name.substr(name.find_first_of("/ ") + 1);
    if (name.starts_with("train")) others.insert(name.starts_with("train/") ? rest : rest.substr(0, rest.find('/')));
  }
  for (const std::string& key : others) {
    if (std::ranges::count(kSubjects, key, &Subject::key) == 0) html += chart(key, key, 1);
  }
  return html;
}

std::string Report::phases() const {
  const auto cell = [](const Json& value) {
    return escape_html(printable(value.is_string() ? value.get<std::string>() : to_line(value)));
  };
  std::string rows;
  for (const Json& phase : phases_) {
    std::vector<std::string> changes;
    const Json changed = phase.value("changes", Json::object());
    for (const auto& item : changed.items()) {
      changes.push_back(concat(cell(item.key()), ": ", cell(item.value().back())));
    }
    rows += concat(R"(<tr><td class="number">)", cell(phase.value("step", Json())), "<td>",
                   cell(phase["continued_from"]), "<td>", join(changes), "</tr>\n");
  }
  if (rows.empty()) return "";
  return concat("<h2>Phases</h2>\n<table>\n<tr><th>After step<th>From<th>Changed options</tr>\n", rows, "</table>\n");
}

std::string Report::answers() const {
  std::string rows;
  for (const auto& [step, shown] : answers_) {
    for (const Json& each : shown) {
      const auto text = [&](const char* key) {
        const Json value = each.value(key, Json());
        return escape_html(printable(value.is_string() ? value.get<std::string>() : ""));
      };
      const Json reward = each.value("reward", Json());
      rows += concat(R"(<tr><td class="number">)", step, "<td>", text("prompt"), "<td>", text("answer"),
                     R"(<td class="number">)", reward.is_number() ? fixed(reward, 3) : "", "</tr>\n");
    }
  }
  if (rows.empty()) return "";
  return concat("<h2>Some answers</h2>\n<table>\n<tr><th>Step<th>Prompt<th>Answer<th>Reward</tr>\n", rows,
                "</table>\n");
}

std::string Report::page(const std::string& title, const std::string& status, int64_t steps,
                         const std::string& recipe) const {
  return concat(kHead, "<title>", escape_html(title), "</title>\n<h1>", escape_html(title), "</h1>\n<p>",
                escape_html(status), ", after step ", grouped_digits(step_), " of ", grouped_digits(steps), ". ",
                counted(tokens_, "token"), " in ", human_duration(seconds_), " of steps.",
                skipped_ > 0 ? concat(" ", counted(skipped_, "step"), " changed nothing.") : "", "</p>\n", legend(),
                "<main>\n", charts(), "</main>\n", phases(), answers(), "<h2>Recipe</h2>\n<pre>", escape_html(recipe),
                "</pre>\n</html>\n");
}

}  // namespace gloam
