#include "cli/resumed_options.h"

#include "base/log.h"
#include "train/run_folder.h"

namespace gloam::cli {
namespace {

// They are no part of a run's identity, so a command may change them. They last until one does.
constexpr std::array kLasting = {"model",      "adapter",       "dataset",          "epochs",     "max-steps",
                                 "save-steps", "save-interval", "keep-checkpoints", "save-dtype", "eval-dataset",
                                 "eval-steps", "keep-best",     "log-max-logit",    "tensorboard"};

// The options of a run's identity, by name, with null for those that had no value.
Json defining_options(const Json& record) {
  Json values = Json::object();
  for (const auto& item : record.at("identity").items()) {
    if (item.key().starts_with("--")) values[item.key().substr(2)] = item.value();
  }
  return values;
}

Json lasting_options(const fs::path& folder) {
  Json values = Json::object();
  const std::optional<fs::path> recipe = recorded_recipe(folder);
  if (!recipe) return values;
  const Options latest("train", kTrain, {fs::absolute(*recipe)});
  for (const char* name : kLasting) values[name] = latest.in_recipe(name).value_or(Json());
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

Json options_left_out(const Options& options, const fs::path& folder) {
  const Json saved = resumed_record(folder);
  const Json record = saved.is_null() ? started_record(folder) : saved;
  if (record.is_null()) return Json::object();
  Json values = defining_options(record);
  if (const std::optional<std::string> name = find_change(options, values)) {
    if (saved.is_null()) return Json::object();  // nothing was saved, so a new run may take that one's place
    refuse_change(folder, "--" + *name, values[*name], options.get<Json>(*name));
  }
  values.update(lasting_options(folder));
  if (options.given("epochs")) values.erase("max-steps");
  Json left_out = Json::object();
  for (const auto& item : values.items()) {
    if (!options.given(item.key()) && !item.value().is_null()) left_out[item.key()] = item.value();
  }
  return left_out;
}

}  // namespace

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
