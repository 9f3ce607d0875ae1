#include "cli/resumed_options.h"

#include "base/log.h"
#include "cli/continued_options.h"
#include "cli/settings.h"
#include "run/run_folder.h"

namespace gloam::cli {
namespace {

constexpr std::array kLasting = {"model",          "adapter",        "dataset",           "epochs",
                                 "max-steps",      "save-steps",     "save-interval",     "keep-checkpoints",
                                 "save-dtype",     "eval-dataset",   "eval-steps",        "keep-best",
                                 "log-max-logit",  "tensorboard",    "teacher",           "sampler",
                                 "server-timeout", "reward-timeout", "answers-in-flight", "max-sampler-gap",
                                 "save-rollouts",  "max-tokens",     "save-last",         "report-to"};

// What a run computed before there was an option to compute something else.
Json predated_options(const Json& recorded) {
  Json values{{"objective", "sft"},     {"muon-momentum", 0.95}, {"z-loss-coef", 0},   {"router-z-loss-coef", 0},
              {"balance-loss-coef", 0}, {"skip-steps", 0},       {"use-rslora", false}};
  for (const char* name : {"mtp-steps", "rope-theta", "rope-scaling", "batch-tokens", "token-weights", "continue-from",
                           "system", "max-rows"}) {
    values[name] = nullptr;
  }
  if (recorded.value("eval-share", Json(0)) > 0) values["hold-out-tails"] = false;
  return values;
}

// The first option that the command gives another value.
std::optional<std::string> find_change(const Options& options, const Json& recorded) {
  for (const auto& item : recorded.items()) {
    if (!options.given(item.key())) continue;
    const auto now = options.get<Json>(item.key());
    if (now != item.value() && (item.key() != "dtype" || now != "auto")) return item.key();
  }
  return std::nullopt;
}

Json options_of_resumed_run(const Options& options, const fs::path& folder) {
  const Json saved = resumed_record(folder);
  const Json record = saved.is_null() ? started_record(folder) : saved;
  if (record.is_null()) return Json::object();
  Json values = defining_options(record);
  if (const std::optional<std::string> name = find_change(options, values)) {
    if (saved.is_null()) return Json::object();  // nothing was saved, so a new run may take that one's place
    refuse_change(folder, "--" + *name, values[*name], options.get<Json>(*name));
  }
  Json lasting = recorded_lasting_options(folder);
  if (lasting.is_null()) {
    require(options.given("max-steps") || options.given("epochs"), "cannot resume ", folder.string(),
            ": its length was recorded in ", (folder / kRecipeFile).string(),
            ", which is missing. Give --max-steps or --epochs.");
    return values;
  }
  for (const char* name : {"max-steps", "max-tokens", "epochs"}) {
    if (!options.given(name)) continue;
    for (const std::string& rival : rivals_of(name)) lasting.erase(rival);
  }
  for (const char* name : {"model", "adapter"}) {
    require(options.given(name) || !is_lost_checkpoint(lasting.value(name, Json())), "cannot resume ", folder.string(),
            ": its --", name, ", ", excerpt(lasting.value(name, Json())),
            ", is not there. Name its new place, or go on in another folder with --continue-from ", folder.string(),
            ".");
  }
  values.update(lasting);
  return values;
}

}  // namespace

Json lasting_options(const Options& options) {
  Json values = Json::object();
  for (const char* name : kLasting) values[name] = options.find<Json>(name).value_or(Json());
  return values;
}

Json defining_options(const Json& record) {
  Json recorded = Json::object();
  for (const auto& item : record.at("identity").items()) {
    if (item.key().starts_with("--")) recorded[item.key().substr(2)] = item.value();
  }
  Json values = predated_options(recorded);
  values.update(recorded);
  return values;
}

// Format 1 has them only in the run's resolved recipe.
Json recorded_lasting_options(const fs::path& folder) {
  if (const Json record = started_record(folder); record.contains("options")) return record["options"];
  const fs::path recipe = folder / kRecipeFile;
  return fs::exists(recipe) ? lasting_options(Options("train", kTrain, {fs::absolute(recipe)})) : Json();
}

bool is_lost_checkpoint(const Json& input) {
  return input.is_string() && checkpoint_step(input.get<std::string>()) && !fs::exists(input.get<std::string>());
}

// A record is a file, so it may name an option that is not for a record to set, such as a command.
void fill_in(Options& options, const Json& values, const std::string& whose) {
  const Json defining = options.defining_result();
  std::vector<std::string> unusual;
  for (const auto& item : values.items()) {
    const bool is_recorded = defining.contains("--" + item.key()) || std::ranges::count(kLasting, item.key()) > 0;
    if (!is_recorded || options.given(item.key()) || item.value().is_null()) continue;
    if (options.find<Json>(item.key()).value_or(Json()) != item.value()) {
      unusual.push_back(concat("--", item.key(), " ", excerpt(item.value())));
    }
    options.set(item.key(), item.value());
  }
  if (!unusual.empty()) log::info("As ", whose, " had them: ", join(unusual), ".");
}

Options with_those_of_earlier_run(Options options, World& world) {
  const std::string folder = options.find<std::string>("output-dir").value_or("");
  const bool resumes = !folder.empty() && options.get<bool>("resume");
  const Json own =
      resumes ? world.from_leader([&] { return options_of_resumed_run(options, folder); }) : Json::object();
  fill_in(options, own, "the run in " + folder);
  if (own.empty() && options.given("continue-from")) {
    fill_in(options, world.from_leader([&] { return inherited_options(options); }),
            "the run of " + options.get<std::string>("continue-from"));
  }
  return with_adapters_base(std::move(options), world);
}

}  // namespace gloam::cli
