#include "base/table.h"
#include "cli/commands.h"
#include "cli/run_result.h"
#include "cli/settings.h"

namespace gloam::cli {
namespace {

constexpr std::array kVerdicts = {"applied", "ignored", "applied in part", "too small to tell"};  // by Applied

const char* verdict_of(const AppliedShare& share) { return kVerdicts.at(static_cast<size_t>(share.verdict())); }

// The flags of a training step, which a comparison of log-probabilities has no use for.
void warn_of_training_flags(const Options& options) {
  for (const Section& section : option_sections()) {
    for (const Option& option : section.options) {
      const std::string name(option.name);
      const bool is_for_training = (option.commands & (kVerify | kEval)) == kVerify && name != "batch-size";
      if (is_for_training && section.title != kServerSection.title && options.flagged(name)) {
        options.warn_unused({name.c_str()}, "--server");
      }
    }
  }
}

// "mlp.up_proj, self_attn.kv_b_proj (in decoding)"
std::vector<std::string> kinds_with(Applied verdict, const std::vector<PhaseFindings>& phases) {
  std::map<std::string, std::vector<std::string>> phases_of;
  for (const PhaseFindings& found : phases) {
    for (size_t kind = 1; kind < found.shares.size(); ++kind) {
      if (found.shares[kind].verdict() == verdict) phases_of[found.shares[kind].modules].push_back(found.phase);
    }
  }
  std::vector<std::string> kinds;
  kinds.reserve(phases_of.size());
  for (const auto& [kind, where] : phases_of) {
    kinds.push_back(where.size() == phases.size() ? kind : concat(kind, " (in ", join(where), ")"));
  }
  return kinds;
}

// The first that applies, since a later one may only follow from it. Empty if there is none.
std::string find_problem(const ServerFindings& findings, double tolerance) {
  const std::vector<PhaseFindings>& phases = findings.phases;
  const auto too_wide = [&](const std::string& phase, const Gap& gap) {
    return concat("its log-probabilities differ from gloam's by ", fixed(gap.mean, 4), " in ", phase,
                  ", which is beyond --server-tolerance ", tolerance, ".");
  };
  for (const PhaseFindings& found : phases) {
    if (found.base.mean <= tolerance) continue;
    return concat(findings.server, " does not compute this model: ", too_wide(found.phase, found.base),
                  " Check that its ", findings.model, " is --model, and in what precision it runs.");
  }
  if (!phases.front().adapted) return "";
  constexpr const char* kAdvice = " Merge the adapter with `gloam export`, and serve that.";
  const auto whole_is = [&](Applied verdict) {
    return [verdict](const PhaseFindings& found) { return found.shares.front().verdict() == verdict; };
  };
  if (std::ranges::all_of(phases, whole_is(Applied::kNot)) && kinds_with(Applied::kFully, phases).empty()) {
    return concat(findings.server, " takes the adapter, and ignores all of it.", kAdvice);
  }
  std::vector<std::string> faults;
  if (const auto kinds = kinds_with(Applied::kNot, phases); !kinds.empty()) {
    faults.push_back("ignores the adapter on " + join(kinds));
  }
  if (const auto kinds = kinds_with(Applied::kInPart, phases); !kinds.empty()) {
    faults.push_back("applies it in part, or at another scale, on " + join(kinds));
  }
  if (!faults.empty()) return concat(findings.server, " ", join(faults, "; and it "), ".", kAdvice);
  for (const PhaseFindings& found : phases) {
    if (!found.adapted) continue;
    const AppliedShare& whole = found.shares.front();
    if (whole.verdict() == Applied::kUnclear && found.adapted->mean <= tolerance) {
      return concat("nothing is proved, since in ", found.phase, " the adapter changes too little to stand out from ",
                    findings.server, "'s rounding. Raise --batch-size, or use data that the adapter was trained on.");
    }
    if (whole.verdict() == Applied::kFully && found.adapted->mean <= tolerance) continue;
    return concat(findings.server, " computes the model, but not this adapter: in ", found.phase, " it shows ",
                  fixed(whole.share, 2), " of its effect, with a mean gap of ", fixed(found.adapted->mean, 4),
                  ". Check that it has this very adapter, and not another version under its name.");
  }
  return "";
}

Json as_json(const Gap& gap) { return {{"tokens", gap.tokens}, {"mean_gap", gap.mean}, {"largest_gap", gap.largest}}; }

Json as_json(const std::vector<PhaseFindings>& phases) {
  Json all = Json::object();
  for (const PhaseFindings& found : phases) {
    Json& own = all[found.phase] = {{"base", as_json(found.base)}};
    if (found.adapted) own["adapter"] = as_json(*found.adapted);
    for (const AppliedShare& share : found.shares) {
      own["modules"][share.modules] = {
          {"share", share.share}, {"standard_error", share.standard_error}, {"verdict", verdict_of(share)}};
    }
  }
  return all;
}

std::string as_text(const std::vector<PhaseFindings>& phases) {
  std::vector<TableRow> gaps{{"log-probabilities", "tokens", "mean gap", "largest gap"}};
  std::vector<TableRow> shares{{"share of the effect"}};
  for (const PhaseFindings& found : phases) {
    const auto add = [&](const char* what, const Gap& gap) {
      gaps.push_back(
          {concat(what, ", ", found.phase), grouped_digits(gap.tokens), fixed(gap.mean, 5), fixed(gap.largest, 5)});
    };
    add("base", found.base);
    if (found.adapted) add("adapter", *found.adapted);
    if (!found.shares.empty()) shares.front().insert(shares.front().end(), {found.phase, ""});
    for (size_t index = 0; index < found.shares.size(); ++index) {
      const AppliedShare& share = found.shares[index];
      if (shares.size() == index + 1) shares.push_back({share.modules});
      const bool is_clear = share.verdict() != Applied::kUnclear;
      shares[index + 1].insert(shares[index + 1].end(), {is_clear ? fixed(share.share, 2) : "", verdict_of(share)});
    }
  }
  return aligned_table(gaps) + (shares.size() > 1 ? "\n" + aligned_table(shares) : "");
}

}  // namespace

void run_verify_server(const Options& typed, World& world) {
  const Options options = for_answering(typed, world);
  warn_of_training_flags(options);
  const ServerSettings settings = server_settings(options);
  const ServerFindings findings = check_server(job_settings(options), settings, world);
  if (!world.leads()) return;
  const std::string problem = find_problem(findings, settings.tolerance);
  const std::vector<std::string> unclear = kinds_with(Applied::kUnclear, findings.phases);
  std::string text = as_text(findings.phases);
  if (!unclear.empty()) text += concat("\nNot proved, for too small an effect: ", join(unclear), ".");
  if (problem.empty()) {
    text +=
        concat("\nPassed: ", findings.server, " computes this model", options.given("adapter") ? " and adapter." : ".");
  }
  print_result(options, world,
               {{"passed", problem.empty()},
                {"server", findings.server},
                {"phases", as_json(findings.phases)},
                {"ignored", kinds_with(Applied::kNot, findings.phases)},
                {"not_proved", unclear}},
               text);
  require(problem.empty(), problem);
}

}  // namespace gloam::cli
