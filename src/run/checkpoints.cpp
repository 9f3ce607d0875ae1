#include "run/checkpoints.h"

#include "run/checksums.h"
#include "run/stored_place.h"

namespace gloam {
namespace {

Json read_verified_state(const fs::path& folder, World& world) {
  try {
    verify_checksums(folder, world);
  } catch (const CommunicationError&) {
    throw;
  } catch (const Error& error) {
    fail<SharedError>(describe_damage(folder, error));
  }
  return read_versioned(folder / "trainer/state.json");
}

TrainerState trainer_state_of(const Json& state) {
  const Json& best = state.at("best");
  return {.step = state.at("step"),
          .updates = state.at("updates"),
          .failures_in_a_row = state.at("failures_in_a_row"),
          .best = {best.at("step"), best.at("loss"), best.at("set")},
          .schedule_start = state.value("schedule_start", int64_t{0}),
          .manners = state.value("manners", Json::array()),
          .generations = state.value("generations", int64_t{0})};
}

void write_whole_or_not_at_all(const fs::path& folder, const LoadedModel& loaded, RunFolder* run, World& world,
                               const std::function<void(const fs::path&)>& write) {
  // The save may take as long as it needs, but a rank that never gets to it must meet the time-out of an exchange.
  const bool is_in_run = world.all().all_reduce(index_tensor({run != nullptr ? 1 : 0})).item<bool>();
  const auto undo = [&] {
    std::error_code ignored;
    fs::remove_all(staging_path(folder), ignored);  // on a full disk, that gives the room back
  };
  try {
    world.together([&] {
      if (run != nullptr) run->sync_metrics();
      if (world.leads()) begin_staging(folder);
    });
    world.together([&] {
      require(fs::exists(staging_path(folder)), "cannot see ", folder.parent_path().string(),
              " as rank 0 does. --output-dir must be on a file system that all ranks share.");
    });
    write(staging_path(folder));
    if (!loaded.saves_only_factors()) world.together(require_unchanged_mappings);
    world.together([&] {
      if (!world.leads()) return;
      carry_additions_over(folder);
      publish(folder);
    });
  } catch (const SharedError& error) {
    if (world.leads()) undo();
    const std::string_view reason = error.what();
    fail<SharedError>(
        "cannot save ", folder.string(), ": ", reason, reason.ends_with('.') ? "" : ".",
        is_in_run ? " Earlier checkpoints are untouched. Remove the cause, and go on with --resume." : "");
  } catch (const std::exception&) {
    undo();
    throw;
  }
}

}  // namespace

void save_final(const fs::path& folder, Engine& engine, std::optional<at::ScalarType> type, RunFolder* run,
                World& world) {
  write_whole_or_not_at_all(folder, engine.loaded(), run, world,
                            [&](const fs::path& staged) { engine.save(staged, type); });
}

void save_checkpoint(const fs::path& folder, Engine& engine, const TrainerState& state,
                     const std::optional<DataPlace>& place, const RunRecord& record, RunFolder* run, World& world) {
  write_whole_or_not_at_all(folder, engine.loaded(), run, world, [&](const fs::path& staged) {
    engine.save_state(staged);
    const Json saved_place = place ? write_place(staged, *place, world) : Json();
    world.together([&] {
      if (!world.leads()) return;
      write_json(staged / "trainer/state.json",
                 {{"format_version", kRunFormat},
                  {"step", state.step},
                  {"updates", state.updates},
                  {"failures_in_a_row", state.failures_in_a_row},
                  {"best", {{"step", state.best.step}, {"loss", state.best.loss}, {"set", state.best.set}}},
                  {"by_clock", state.by_clock},
                  {"manners", state.manners},
                  {"generations", state.generations},
                  {"schedule_start", state.schedule_start},
                  {"missed_updates", engine.missed_updates()},
                  {"place", saved_place},
                  {"identity", record.identity},
                  {"options", record.options},
                  {"saves_bfloat16", record.saves_bfloat16},
                  {"passes", record.micro_batches}});
    });
    record_checksums(staged, world);
  });
}

TrainerState load_checkpoint(const fs::path& folder, Engine& engine, World& world) {
  const Json state = read_verified_state(folder, world);
  engine.load_state(folder, state.at("updates"), state.value("missed_updates", MissedUpdates()));
  return trainer_state_of(state);
}

std::pair<TrainerState, CarriedState> adopt_checkpoint(const fs::path& folder, Engine& engine, World& world) {
  const Json state = read_verified_state(folder, world);
  return {trainer_state_of(state),
          engine.adopt_state(folder, state.at("updates"), state.value("missed_updates", MissedUpdates()))};
}

}  // namespace gloam
