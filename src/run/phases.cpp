#include "run/phases.h"

#include "base/log.h"
#include "run/stored_place.h"

namespace gloam {
namespace {

// A checkpoint holds no base under an adapter, and of a whole model only what trains is read from it.
void require_fitting_inputs(const Continuation& from, const Json& identity, const LoadedModel& loaded) {
  const Json earlier = recorded_state(from.checkpoint).at("identity");
  const char* key = earlier.contains(kWeightsKey) ? kWeightsKey : kFormerWeightsKey;
  if (earlier.value(key, Json()) == identity.at(key) && !from.trains_less) return;
  if (!fs::exists(from.checkpoint / kAdapterConfigFile)) {
    require(!loaded.folders().adapter, "--adapter has no place beside --continue-from ", from.checkpoint.string(),
            ", which is a whole model.");
    return loaded.require_frozen_as_in(from.checkpoint);
  }
  const std::optional<fs::path>& adapter = loaded.folders().adapter;
  require(adapter && fs::equivalent(*adapter, from.checkpoint), from.checkpoint.string(),
          from.trains_less ? " had other tensors train. Leave out --adapter."
                           : " was trained from other weights than this --model and --adapter have. Give the same, "
                             "or to put it on another base, give it as --adapter too.");
}

std::string describe_changes(const Json& changes) {
  const auto shown = [](const Json& value) { return value.is_null() ? "none" : excerpt(value); };
  std::vector<std::string> texts;
  for (const auto& item : changes.items()) {
    texts.push_back(concat("--", item.key(), " from ", shown(item.value()[0]), " to ", shown(item.value()[1])));
  }
  return texts.empty() ? "No option has changed." : concat("Changed: ", join(texts, "; "), ".");
}

}  // namespace

DataPlace place_to_continue(const Continuation& from, const Json& identity) {
  DataPlace place = read_place(from.checkpoint);
  const auto has_changed = [&](const char* name) { return from.changes.contains(name); };
  const bool has_same_order =
      recorded_state(from.checkpoint).at("identity").value(kTokensKey, Json()) == identity.at(kTokensKey) &&
      std::ranges::none_of(std::array{"seed", "shuffle", "dataset-weights", "token-weights", "max-length", "overlong",
                                      "text-windows", "eval-share"},
                           has_changed);
  if (place.order != 0 || has_same_order) return place;
  log::warning(from.checkpoint.string(),
               " does not say which samples its run had seen, so this run's data starts afresh, and so does its count "
               "of tokens.");
  return {.step = place.step};
}

TrainerState continue_from(const Continuation& from, const Json& identity, Engine& engine, World& world) {
  world.together([&] { require_fitting_inputs(from, identity, engine.loaded()); });
  auto [state, carried] = adopt_checkpoint(from.checkpoint, engine, world);
  log::info("Continuing after step ", state.step, " of ", from.checkpoint.string(),
            ", with its weights and the optimizer's state of ", counted(carried.kept, "tensor"),
            carried.fresh > 0 ? concat("; that of ", grouped_digits(carried.fresh), " starts afresh") : "", ".");
  log::info(describe_changes(from.changes));
  state.best = {};  // which is in the other run's folder
  state.failures_in_a_row = 0;
  return state;
}

}  // namespace gloam
