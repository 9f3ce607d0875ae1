#include "cli/resumed_options.h"

#include "base/log.h"
#include "run/run_folder.h"

namespace gloam::cli {
namespace {

constexpr std::array kLasting = {"model",          "adapter",        "dataset",           "epochs",
                                 "max-steps",      "save-steps",     "save-interval",     "keep-checkpoints",
                                 "save-dtype",     "eval-dataset",   "eval-steps",        "keep-best",
                                 "log-max-logit",  "tensorboard",    "teacher",           "sampler",
                                 "server-timeout", "reward-timeout", "answers-in-flight", "max-sampler-gap",
                                 "save-rollouts"};

// The options of a run's identity, by name, with null for those that had no value.
Json defining_options(const Json& record) {
  Json values = Json::object();
  for (const auto& item : record.at("identity").items()) {
    if (item.key().starts_with("--")) values[item.key().substr(2)] = item.value();
  }
  return values;
}

// Format 1 has them only in the run's resolved recipe.
Json recorded_lasting_options(const Options& options, const fs::path& folder) {
  if (const Json record = started_record(folder); record.contains("options")) return record["options"];
  const fs::path recipe = folder / kRecipeFile;
  if (fs::exists(recipe)) return lasting_options(Options("train", kTrain, {fs::absolute(recipe)}));
  require(options.given("max-steps") || options.given("epochs"), "cannot resume ", folder.string(),
          ": its length was recorded in ", recipe.string(), ", which is missing. Give --max-steps or --epochs.");
  return Json::object();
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

Json options_left_out(const Options& options, const fs::path& folder) {
  const Json saved = resumed_record(folder);
  const Json record = saved.is_null() ? started_record(folder) : saved;
  if (record.is_null()) return Json::object();
  Json values = defining_options(record);
  if (const std::optional<std::string> name = find_change(options, values)) {
    if (saved.is_null()) return Json::object();  // nothing was saved, so a new run may take that one's place
    refuse_change(folder, "--" + *name, values[*name], options.get<Json>(*name));
  }
  values.update(recorded_lasting_options(options, folder));
  if (options.given("epochs")) values.erase("max-steps");
  Json left_out = Json::object();
  for (const auto& item : values.items()) {
    if (!options.given(item.key()) && !item.value().is_null()) left_out[item.key()] = item.value();
  }
  return left_out;
}

}  // namespace

Json lasting_options(const Options& options) {
  Json values = Json::object();
  for (const char* name : kLasting) values[name] = options.find<Json>(name).value_or(Json());
  return values;
}

Options with_those_of_resumed_run(Options options, World& world) {
  const std::optional<std::string> folder = options.find<std::string>("output-dir");
  if (!folder || !options.get<bool>("resume")) return options;
  const Json left_out = world.from_leader([&] { return options_left_out(options, *folder); });
  std::vector<std::string> unusual;
  for (const auto& item : left_out.items()) {
    if (options.find<Json>(item.key()).value_or(Json()) != item.value()) {
      unusual.push_back(concat("--", item.key(), " ", excerpt(item.value())));
    }
    options.set(item.key(), item.value());
  }
  if (!unusual.empty()) log::info("As the run in ", *folder, " had them: ", join(unusual), ".");
  return options;
}

}  // namespace gloam::cli
