// Engine::save, and the saving and loading of its state. Making a folder appear whole or not at all is left to
// run/checkpoints.h.
#include "engine/engine.h"

namespace gloam {
namespace {

constexpr const char* kOptimizerStem = "optimizer";

// Calls visit(name, parameter, this rank's shard) for each tensor of the optimizer's state, held here or not. That
// includes NoRA's A as it trains, since the adapter holds it as it is used.
template <typename Visit>
void for_each_state(const Model& model, const Optimizer& optimizer, const Visit& visit) {
  for (const Parameter& parameter : model.registry().parameters) {
    if (!parameter.trainable) continue;
    if (parameter.unit_columns) visit(parameter.name + ".unnormalised", parameter, parameter.shard);
    const std::vector<std::string> kinds = state_names(optimizer.settings(), parameter);
    for (size_t kind = 0; kind < kinds.size(); ++kind) {
      visit(concat(parameter.name, ".", kinds[kind]), parameter, optimizer.state(parameter, kind));
    }
  }
}

std::unique_ptr<Weights> read_optimizer_state(const fs::path& folder) {
  return std::make_unique<Weights>(read_tensor_files(folder / "trainer", kOptimizerStem),
                                   (folder / "trainer").string());
}

}  // namespace

void Engine::prepare_folder(const fs::path& folder) {
  world_.together([&] {
    if (!world_.leads()) return;
    fs::create_directories(folder);
    require(fs::is_empty(folder), folder.string(), " already holds files. Name a new folder.");
    if (!loaded_.has_text()) loaded_.set_text(read_text_files(loaded_.folders()));
  });
}

void Engine::save(const fs::path& folder, std::optional<at::ScalarType> type) {
  prepare_folder(folder);
  loaded_.save(folder, type, /*exact=*/false, world_);
}

void Engine::save_state(const fs::path& folder) {
  std::vector<Outgoing> tensors;
  for_each_state(model(), optimizer(), [&](const std::string& name, const Parameter& parameter, const Tensor& shard) {
    tensors.push_back(sharded_tensor({name, at::kFloat, parameter.shape}, parameter, shard));
  });
  prepare_folder(folder);
  loaded_.save(folder, std::nullopt, /*exact=*/true, world_);
  world_.together([&] { fs::create_directories(folder / "trainer"); });
  write_tensors(folder / "trainer", kOptimizerStem, tensors, world_, kDefaultShardBytes);
}

void Engine::restore_optimizer(const Weights& saved, int64_t updates, MissedUpdates missed) {
  for_each_state(model(), optimizer(), [&](const std::string& name, const Parameter& parameter, const Tensor& shard) {
    optimizer().set_missed_updates(parameter, missed.contains(parameter.name) ? missed[parameter.name] : 0);
    if (!shard.defined() || saved.find(name) == nullptr) return;
    shard.copy_(parameter.placement.shard().cut(saved.view(name)).values);
    saved.release(name);
  });
  share_updates();
  updates_ = updates;
  missed_updates_ = std::move(missed);
}

void Engine::load_state(const fs::path& folder, int64_t updates, MissedUpdates missed) {
  const Optimizer& own = optimizer();
  std::unique_ptr<Weights> saved;
  world_.together([&] {
    loaded_.check_restorable(folder);
    saved = read_optimizer_state(folder);
    size_t count = 0;
    for_each_state(model(), own, [&](const std::string& name, const Parameter& parameter, const Tensor&) {
      saved->check(name, parameter.shape);
      ++count;
    });
    require(count == saved->list().size(), folder.string(), " has the state of another optimizer, or of more tensors ",
            "than train here. Use the options that it was saved with.");
  });
  discard_gradients();
  loaded_.restore(folder);
  restore_optimizer(*saved, updates, std::move(missed));
}

CarriedState Engine::adopt_state(const fs::path& folder, int64_t updates, MissedUpdates missed) {
  const Optimizer& own = optimizer();
  const bool holds_an_adapter = fs::exists(folder / kAdapterConfigFile);
  std::unique_ptr<Weights> saved;
  std::set<std::string_view> kept;
  std::set<std::string_view> fresh;
  world_.together([&] {
    if (holds_an_adapter) loaded_.check_restorable(folder);
    saved = read_optimizer_state(folder);
    for_each_state(model(), own, [&](const std::string& name, const Parameter& parameter, const Tensor&) {
      if (saved->find(name) != nullptr) saved->check(name, parameter.shape);
      (saved->find(name) != nullptr ? kept : fresh).insert(parameter.name);
    });
  });
  std::erase_if(missed, [&](const auto& entry) { return !kept.contains(entry.first); });
  for (const std::string_view name : fresh) {
    kept.erase(name);
    missed[std::string(name)] = updates;
  }
  if (holds_an_adapter == loaded_.has_adapter()) loaded_.restore(folder);
  restore_optimizer(*saved, updates, std::move(missed));
  return {std::ssize(kept), std::ssize(fresh)};
}

}  // namespace gloam
