#include "tasks/verify.h"

#include <iomanip>

#include "cli/commands.h"
#include "cli/resumed_options.h"
#include "cli/settings.h"
#include "device/gpu.h"
#include "formats/peft.h"

namespace gloam::cli {
namespace {

// Beyond this a tolerance would let a tensor of half the size pass.
constexpr double kUselessTolerance = 0.5;
constexpr size_t kMostFailuresListed = 40;

struct Part {
  std::string title;
  const std::vector<Finding>* findings;
};

// The findings of one kind.
struct Row {
  const Finding* worst;
  int64_t count = 0;
  int64_t wrong = 0;
};

std::vector<Row> rows_by_kind(const std::vector<Finding>& findings) {
  const auto badness = [](const Finding* finding) {
    return std::pair(finding->wrong(), finding->error / finding->tolerance);
  };
  std::vector<Row> rows;
  for (const Finding& finding : findings) {
    const auto found = std::ranges::find(rows, finding.kind, [](const Row& row) { return row.worst->kind; });
    Row& row = found != rows.end() ? *found : rows.emplace_back(Row{&finding});
    if (badness(&finding) > badness(row.worst)) row.worst = &finding;
    ++row.count;
    row.wrong += finding.wrong() ? 1 : 0;
  }
  return rows;
}

std::string without_prefix(const std::string& kind) {
  return kind.starts_with(kPeftPrefix) ? kind.substr(kPeftPrefix.size()) : kind;
}

std::string table(const std::vector<Part>& parts) {
  size_t width = 0;
  for (const Part& part : parts) {
    width = std::max(width, part.title.size());
    for (const Finding& finding : *part.findings) width = std::max(width, without_prefix(finding.kind).size());
  }
  std::ostringstream text;
  const auto line = [&](const std::string& name, const auto& count, const auto& error, const auto& tolerance,
                        const std::string& verdict) {
    text << std::left << std::setw(static_cast<int>(width) + 2) << name << std::right << std::setw(7) << count
         << std::setw(10) << error << std::setw(11) << tolerance << verdict << '\n';
  };
  text << std::scientific << std::setprecision(1);
  for (const Part& part : parts) {
    if (!part.findings->empty()) line(part.title, "count", "error", "tolerance", "");
    for (const Row& row : rows_by_kind(*part.findings)) {
      const Finding& worst = *row.worst;
      line("  " + without_prefix(worst.kind), row.count, worst.error, worst.tolerance,
           row.wrong == 0 ? "  ok" : concat("  ", row.wrong, " WRONG: ", worst.symptom));
    }
  }
  return text.str();
}

std::vector<std::string> gaps_of(const Verification& step) {
  std::vector<std::string> too_noisy;
  for (const Finding& finding : step.gradients) {
    if (finding.tolerance > kUselessTolerance) too_noisy.push_back(finding.name);
  }
  std::vector<std::string> gaps = step.not_exercised;
  if (!too_noisy.empty()) gaps.push_back(concat("gradients that are mostly rounding noise: ", list_some(too_noisy)));
  return gaps;
}

// Here and below, a second step is the first one again in float32.
std::vector<std::string> gaps_of(const std::vector<Verification>& steps) {
  std::vector<std::string> gaps;
  for (const Verification& step : steps) {
    for (const std::string& gap : gaps_of(step)) {
      if (std::ranges::count(gaps, gap) == 0) gaps.push_back(&step == steps.data() ? gap : "in float32, " + gap);
    }
  }
  return gaps;
}

std::vector<Part> parts_of(const std::vector<Verification>& steps) {
  std::vector<Part> parts;
  for (const Verification& step : steps) {
    const std::string suffix = &step == steps.data() ? "" : " in float32";
    parts.insert(parts.end(), {{"totals" + suffix, &step.totals},
                               {"choices" + suffix, &step.choices},
                               {"gradients" + suffix, &step.gradients},
                               {"updates" + suffix, &step.updates}});
  }
  return parts;
}

}  // namespace

void run_verify(const Options& options, World& world) {
  if (options.given("server")) return run_verify_server(options, world);
  options.warn_unused({"served-adapter", "server-tolerance", "server-timeout"}, "no --server");
  const Options whole =
      options.given("continue-from") ? with_those_of_earlier_run(options, world) : with_adapters_base(options, world);
  const std::vector<Verification> steps = verify(train_settings(whole, world), world);
  if (steps.empty()) return;
  const std::vector<Part> parts = parts_of(steps);
  const std::vector<std::string> gaps = gaps_of(steps);
  Json checks = Json::array();
  std::vector<std::string> failures;
  for (const Part& part : parts) {
    for (const Finding& finding : *part.findings) {
      checks.push_back({{"check", part.title},
                        {"name", finding.name},
                        {"error", finding.error},
                        {"tolerance", finding.tolerance},
                        {"problem", finding.wrong() ? Json(finding.symptom) : Json()}});
      if (finding.wrong()) failures.push_back(concat(part.title, ": ", finding.name, ": ", finding.symptom));
    }
  }

  std::string text = table(parts);
  for (size_t index = 0; index < std::min(failures.size(), kMostFailuresListed); ++index) {
    text += concat("\nWrong in ", failures[index]);
  }
  if (failures.size() > kMostFailuresListed) {
    text += concat("\n... and ", failures.size() - kMostFailuresListed, " more, which --json lists");
  }
  for (const std::string& gap : gaps) text += concat("\nNot exercised: ", gap);
  Json launches = Json::object();  // all by the step as asked, since the plain one runs on the ATen references
  for (const auto& [kernel, count] : gpu() != nullptr ? gpu()->launches() : Gpu::Launches()) {
    launches[kernel] = count;
    text += concat("\nRan on the GPU: ", kernel, ", ", counted(count, "time"));
  }
  for (const Verification& step : steps) {
    if (failures.empty()) text += concat("\nPassed: the step ", step.set_up, " equals the plain one within rounding.");
  }
  print_result(options, world,
               {{"passed", failures.empty()},
                {"loss", steps.front().loss},
                {"plain_loss", steps.front().plain_loss},
                {"checks", checks},
                {"gpu_kernels", launches},
                {"not_exercised", gaps}},
               text);
  require(failures.empty(), "this set-up does not equal the plain one: ", counted(std::ssize(failures), "check"),
          " failed, the first in ", failures.empty() ? "" : failures.front(),
          ". Take options away until it passes, and report the last one.");
}

}  // namespace gloam::cli
