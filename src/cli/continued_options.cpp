#include "cli/continued_options.h"

#include "cli/resumed_options.h"
#include "formats/peft.h"
#include "run/run_folder.h"

namespace gloam::cli {
namespace {

constexpr std::array kOfOnePhase = {"continue-from", "reset", "restart-schedule", "skip-steps"};
constexpr std::array kInSavedFiles = {"rope-theta", "rope-scaling", "index-pattern", "objective"};
constexpr std::array kOfAnAdapter = {"lora-rank", "lora-alpha", "target-modules", "modules-to-save"};

fs::path checkpoint_of(const Options& options) { return find_checkpoint(options.get<std::string>("continue-from")); }

Json options_of(const fs::path& checkpoint) {
  const Json record = recorded_state(checkpoint);
  Json values = defining_options(record);
  Json lasting = record.value("options", Json());
  if (lasting.is_null()) lasting = recorded_lasting_options(fs::canonical(checkpoint).parent_path());
  if (!lasting.is_null()) values.update(lasting);
  for (const char* name : kOfOnePhase) values.erase(name);
  return values;
}

// No value, a list without items, and a number or a flag at rest are all the same here.
Json value_in(const Json& values, const std::string& name) {
  const Json value = values.value(name, Json());
  return value == 0 || value == false || value.empty() ? Json() : value;
}

// Whether a tensor that trained `then` may not train `now`. An option that `now` lacks is as it was.
bool trains_less(const Json& then, const Json& now) {
  const auto differs = [&](const char* name) {
    return now.contains(name) && value_in(then, name) != value_in(now, name);
  };
  const auto has_ended = [&](const char* name) { return differs(name) && value_in(now, name).is_null(); };
  const auto narrows = [&](const char* name) { return differs(name) && !has_ended(name); };
  return std::ranges::any_of(std::array{"tuner", "layers", "index-pattern", "nora"}, differs) ||
         std::ranges::any_of(std::array{"train-only", "freeze"}, narrows) ||
         std::ranges::any_of(std::array{"indexer-loss-coef", "mtp-loss-coef", "mtp-steps", "router-bias-rate"},
                             has_ended);
}

// Those that the command gives, with null for those that it takes back.
Json stated_options(const Options& options, const Json& earlier) {
  Json stated = Json::object();
  std::vector<std::string> known;
  for (const auto& item : earlier.items()) known.push_back(item.key());
  for (std::string name : options.find<std::vector<std::string>>("reset").value_or(std::vector<std::string>())) {
    std::ranges::replace(name, '_', '-');
    require<UsageError>(earlier.contains(name), "--reset ", name, ": that is no option which a run hands on.",
                        suggestion(name, known));
    require<UsageError>(std::ranges::count(kInSavedFiles, name) == 0, "--reset ", name,
                        ": the checkpoint's own files state it. Give --", name, " the value that you want.");
    stated[name] = nullptr;
  }
  const Json all = options.all();
  for (const auto& item : all.items()) {
    const std::string name = item.key().substr(2);
    if (!options.given(name)) continue;
    for (const std::string& rival : rivals_of(name)) stated.emplace(rival, nullptr);
    stated[name] = item.value();
  }
  if (stated.contains("dataset") && stated["dataset"] != earlier.value("dataset", Json())) {
    for (const char* name : {"dataset-weights", "token-weights"}) stated.emplace(name, nullptr);
  }
  if (stated.contains("mtp-loss-coef") && value_in(stated, "mtp-loss-coef").is_null()) {
    stated.emplace("mtp-steps", nullptr);
  }
  return stated;
}

// A scaling extends the context that the checkpoint states. And a run may have removed the checkpoint that was the
// input.
bool needs_own_config_or_weights(const Json& earlier, const Json& stated, const fs::path& checkpoint) {
  if (fs::exists(checkpoint / kAdapterConfigFile)) return is_lost_checkpoint(earlier.value("adapter", Json()));
  return is_lost_checkpoint(earlier.value("model", Json())) ||
         (stated.contains("rope-scaling") && stated["rope-scaling"] != earlier.value("rope-scaling", Json()));
}

void take_checkpoint_as_input(Json& values, const fs::path& checkpoint) {
  if (!fs::exists(checkpoint / kAdapterConfigFile)) {
    values["model"] = checkpoint;
    return;
  }
  values["adapter"] = checkpoint;
  for (const char* name : kOfAnAdapter) values.erase(name);
  if (values.value("nora", "") == "init") values.erase("nora");
}

}  // namespace

Json inherited_options(const Options& options) {
  const fs::path checkpoint = checkpoint_of(options);
  const Json earlier = options_of(checkpoint);
  const Json stated = stated_options(options, earlier);
  const std::string tuner = options.given("tuner") ? options.get<std::string>("tuner") : earlier.value("tuner", "lora");
  require<UsageError>(
      !stated.contains("objective") || stated["objective"] == earlier["objective"], checkpoint.string(),
      " was trained under --objective ", earlier.value("objective", ""),
      ", whose optimizer state means nothing to another. Start a new run with it as --model or --adapter.");
  require<UsageError>(tuner == "lora" || !fs::exists(checkpoint / kAdapterConfigFile), checkpoint.string(),
                      " is an adapter, which --tuner ", tuner,
                      " cannot go on with. Merge it with `gloam export`, and start a new run from that.");

  Json values = earlier;
  for (const auto& item : stated.items()) values.erase(item.key());
  for (const char* name : kOfAnAdapter) {
    const bool is_fixed = earlier.value("tuner", "") == "lora" && !earlier.value("lora-rank", Json()).is_null();
    require<UsageError>(!is_fixed || !stated.contains(name) || stated[name] == earlier.value(name, Json()), "--", name,
                        " is not that of the adapter in ", checkpoint.string(),
                        ", which keeps its own. To change it, merge that with `gloam export`, and start a new run.");
  }
  if (trains_less(earlier, stated) || needs_own_config_or_weights(earlier, stated, checkpoint)) {
    take_checkpoint_as_input(values, checkpoint);
  }
  if (earlier.value("tuner", "") != "lora") {
    for (const char* name : kOfAnAdapter) values.erase(name);
  }
  // Each tensor is saved as it came, and those of a checkpoint come as float32.
  const bool has_other_model =
      (options.given("model") ? stated : values).value("model", Json()) != earlier.value("model", Json());
  if (has_other_model && !stated.contains("save-dtype") && recorded_state(checkpoint).value("saves_bfloat16", false)) {
    values["save-dtype"] = "bfloat16";
  }
  if (tuner == "lora" && earlier.value("tuner", "") != "lora") values.erase("save-dtype");
  return values;
}

std::optional<Continuation> continuation(const Options& options, const OutputSettings& output, World& world) {
  if (!options.given("continue-from")) return std::nullopt;
  const Json found = world.from_leader([&]() -> Json {
    if (output.existing == Existing::kResume && resumed_record(output.folder).contains("step")) return nullptr;
    const fs::path checkpoint = checkpoint_of(options);
    return {checkpoint, options_of(checkpoint)};
  });
  if (found.is_null()) return std::nullopt;
  const Json& then = found[1];
  Json now = defining_options({{"identity", output.defining_options}});
  now.update(output.lasting_options);
  Json changes = Json::object();
  for (const auto& item : then.items()) {
    const Json value = now.value(item.key(), Json());
    const bool is_adapters_own =
        options.given("adapter") && value.is_null() && std::ranges::count(kOfAnAdapter, item.key()) > 0;
    if (value != item.value() && !is_adapters_own) changes[item.key()] = Json::array({item.value(), value});
  }
  if (options.given("batch-tokens")) changes.erase("batch-size");  // which is then unused
  for (const char* name : {"restart-schedule", "skip-steps"}) {
    if (!value_in(now, name).is_null()) changes[name] = Json::array({nullptr, now[name]});
  }
  return Continuation{found[0].get<std::string>(), changes, trains_less(then, now)};
}

Options with_rest_of_phase(Options options) {
  const std::optional<Json> folder = options.in_recipe("output-dir");
  if (!options.in_recipe("continue-from") || (options.command() & kTraining) != 0) return options;
  const Json record = folder ? started_record(folder->get<std::string>()) : Json();
  Json values = record.is_null() ? inherited_options(options.for_training()) : defining_options(record);
  if (!record.is_null()) values.update(record.value("options", Json::object()));
  options.extend_recipe(values);
  return options;
}

Json record_of_like_phase(const Options& options) {
  if (!options.given("continue-from")) return nullptr;
  const Json record = recorded_state(checkpoint_of(options));
  const Json earlier = defining_options(record);
  const auto is_same = [&](const char* name) {
    return earlier.value(name, Json()) == options.find<Json>(name).value_or(Json());
  };
  const bool is_alike = std::ranges::all_of(std::array{"tuner", "train-only", "freeze", "max-length", "optimizer",
                                                       "mtp-loss-coef", "mtp-steps", "indexer-loss-coef"},
                                            is_same);
  return is_alike ? record : Json();
}

}  // namespace gloam::cli
