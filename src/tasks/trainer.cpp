#include "tasks/trainer.h"

#include <iomanip>

#include "base/clock.h"
#include "base/log.h"
#include "base/machine.h"
#include "base/progress.h"
#include "device/gpu.h"
#include "plan/micro_batch_size.h"
#include "run/checkpointer.h"
#include "run/phases.h"
#include "run/run_folder.h"
#include "run/stopping.h"
#include "run/stored_place.h"
#include "tasks/coverage.h"
#include "tasks/job.h"
#include "tasks/liveness.h"
#include "tasks/memory.h"
#include "tasks/validation.h"
#include "weights/serving.h"

namespace gloam {
namespace {

constexpr int64_t kMostFailuresInARow = 3;

std::vector<fs::path> inputs_of(const JobSettings& job, const LongRunSettings& long_run) {
  std::vector<fs::path> inputs = job.data.sources;
  for (const NamedSource& set : job.data.eval_sets) inputs.push_back(set.source);
  inputs.emplace_back(job.sources.model);
  if (long_run.continuation) inputs.push_back(long_run.continuation->checkpoint);
  if (job.sources.adapter) inputs.emplace_back(*job.sources.adapter);
  if (const auto* sampled = std::get_if<OnPolicySettings>(&job.method); sampled != nullptr && sampled->teacher) {
    inputs.emplace_back(*sampled->teacher);
  }
  return inputs;
}

bool exercises_an_indexer(Job& job) {
  for (int64_t index = 0; index < job.dataset().size(); ++index) {
    if (Coverage(job.engine().model(), job.batch({index})).exercises_what_trains()) return true;
  }
  return false;
}

class Trainer {
 public:
  Trainer(const TrainSettings& settings, const OutputSettings& output, const LongRunSettings& long_run, World& world,
          const StepListener& on_step)
      : settings_(settings),
        output_(output),
        long_run_(long_run),
        world_(world),
        on_step_(on_step),
        stopping_(long_run),
        folder_(world.leads() ? std::make_unique<RunFolder>(output, long_run, inputs_of(settings.job, long_run))
                              : nullptr),
        job_(settings, world),
        validation_(settings.tuning.losses, job_, world),
        method_(make_method(settings.job.method, engine(), {world, settings.job.data.text_options, output.folder})),
        profiler_(output.profile, profile_folder(output.folder), world.rank(), compute_device().is_cuda()),
        liveness_(engine().model()),
        record_{output.defining_options,
                record_of_micro_batch_size(layout_of(settings.job.mesh, engine().execution(), world)),
                output.lasting_options, engine().loaded().saves_plain_bfloat16(output.type)},
        checkpointer_(std::make_unique<Checkpointer>(output.folder, long_run.on_checkpoint, folder_.get(), record_,
                                                     engine(), stopping_, world)) {
    require(job_.dataset().has_labels() || !settings.tuning.losses.language,
            "no token of the dataset carries loss. `gloam preview` shows the samples as the model sees them.");
    require(
        settings.tuning.losses.language || exercises_an_indexer(job_),
        "no sample can teach the indexers: no token has two different keys or pools before it. Use longer samples.");
    engine().allocate_optimizer_state();
    record_.identity.update(job_.identity());
    record_.identity.update(method_->identity());
    warn_about_serving(engine().model(), !engine().loaded().whole_tensors().empty());
  }

  TrainResult run() {
    const fs::path destination = final_folder(output_.folder);
    const int64_t start = world_.from_leader([&] { return folder_->claim(record_, former_identity()); });
    open_feed(start);
    const int64_t steps = steps_;
    if (!world_.from_leader([&] { return begin(); })) {
      log::info(output_.folder.string(), " has finished already.");
      return {destination, steps, std::nullopt, true};
    }
    load_state(start);
    describe_data();
    if (state_.step == 0) report(score());

    stopping_.begin();
    try {
      const LostPagesAsZeros survives_its_base;
      if (const std::optional<std::string> reason = take_steps(steps)) return stop(*reason);
      require<SharedError>(state_.updates > 0, "every step was skipped, so there is nothing to save.");
      save_final(destination, engine(), output_.type, folder_.get(), world_);
    } catch (const std::exception& error) {
      // Other ranks may be waiting for this one, or the weights be half updated.
      if (updating_ || (world_.size() > 1 && dynamic_cast<const SharedError*>(&error) == nullptr)) throw;
      fail(message_of(error), checkpointer_->rescue(settled_));
    }
    if (const int64_t taken = ceil_div(state_.updates, traits().updates_per_step); taken < steps) {
      log::warning(steps - taken, " of ", counted(steps, "step"), " changed nothing: see metrics.jsonl.");
    }
    if (folder_) folder_->tidy_checkpoints(state_.best.step);  // a kill may have come between a save and its tidying
    if (folder_) folder_->record_finish();                     // whatever becomes of the evaluation
    checkpointer_->announce(destination, steps);
    if (evaluates_saved_files()) evaluate_saved_files(destination);
    if (folder_) folder_->conclude(Outcome::kFinished, "Finished");
    if (state_.best.step > 0) {
      const bool rises = traits().measure_rises;
      log::info(rises ? "The highest " : "The lowest ", traits().measure, ", ",
                fixed(rises ? -state_.best.loss : state_.best.loss, 4), ", was that of ",
                checkpoint_folder(output_.folder, state_.best.step).string(), ".");
    }
    return {destination, steps, last_loss_, true};
  }

 private:
  Engine& engine() { return job_.engine(); }
  const Method::Traits& traits() const { return method_->traits(); }
  Moment moment() const { return {state_.step, steps_}; }
  bool is_due(int64_t interval) const { return interval > 0 && state_.step % interval == 0; }

  Json former_identity() {
    return {{kFormerWeightsKey, concat(std::hex, engine().loaded().fingerprint(ByteSample::kStarts))}};
  }

  // `start` is the step of the run's own checkpoint, or 0.
  void open_feed(int64_t start) {
    DataPlace place;
    world_.together([&] {
      if (start > 0) {
        place = read_place(checkpoint_folder(output_.folder, start));
      } else if (long_run_.continuation) {
        place = place_to_continue(*long_run_.continuation, record_.identity);
        place.compare_with(job_.dataset());
      }
    });
    feed_ = std::make_unique<Feed>(settings_.order, job_.dataset(), place);
    for (int64_t skipped = 0; start == 0 && skipped < settings_.skipped_steps; ++skipped) feed_->skip();
    steps_ = feed_->last_step();
    require<UsageError>(start > 0 || steps_ > place.step, "this run has no step to take: it starts after ",
                        counted(place.step, "step"), " and ", counted(place.tokens, "token"),
                        ", which count toward its length, as do skipped batches toward ",
                        "--epochs. Raise --max-steps, --max-tokens or --epochs.");
    require<UsageError>(output_.profile.steps.begin <= steps_, "--profile starts at step ", output_.profile.steps.begin,
                        ", but the run has only ", counted(steps_, "step"), ".");
    checkpointer_->follow(*feed_);
    engine().loaded().set_longest_trained(std::max(place.longest, job_.dataset().longest()));
  }

  // On rank 0. Returns whether there is anything to do.
  bool begin() {
    if (!folder_->begin(steps_)) return false;
    folder_->require_space(engine().loaded().least_saved_bytes(output_.type));
    return true;
  }

  void load_state(int64_t start) {
    if (start > 0) {
      state_ = checkpointer_->load(start);
      log::info("Resuming after step ", start, ".");
    } else if (const std::optional<Continuation>& from = long_run_.continuation) {
      Json identity = record_.identity;
      identity.update(former_identity());
      state_ = continue_from(*from, identity, engine(), world_);
      warn_about_phase(from->changes);
      if (settings_.restarts_schedule) state_.schedule_start = state_.step;
      if (folder_) {
        folder_->follow(from->checkpoint,
                        {{"step", state_.step}, {"continued_from", from->checkpoint}, {"changes", from->changes}});
      }
    }
    state_.manners = job_.add_manners(state_.manners);
    settled_ = state_;
  }

  // What a user may not expect of these changes.
  void warn_about_phase(const Json& changes) const {
    if (traits().has_reference && (changes.contains("model") || changes.contains("adapter"))) {
      log::warning("the reference is the model that --model and --adapter give, and those have changed.");
    }
    if (changes.contains("tuner") && !changes.contains("learning-rate")) {
      log::warning("--tuner has changed, and the rate is still ", settings_.schedule.peak,
                   ". Give --learning-rate for another.");
    }
    if (settings_.skipped_steps > 0 && feed_->is_in_new_order()) {
      log::warning(
          "the samples come in a new order, so --skip-steps passes over others than the earlier run would have taken "
          "next.");
    }
    const std::vector<OrderSettings::Point>& ramp = settings_.order.batch_tokens;
    if (changes.contains("batch-ramp") && ramp.size() > 1 && ramp.back().tokens <= feed_->tokens()) {
      log::warning("--batch-ramp has no effect: it counts from the first phase, and the run has had ",
                   counted(feed_->tokens(), "token"), ".");
    }
  }

  // The training loop. Returns why it stopped early, if it did.
  std::optional<std::string> take_steps(int64_t steps) {
    Progress progress("step", steps, state_.step, traits().measure);
    while (state_.step < steps) {
      const bool last = ++state_.step == steps;
      profiler_.before(state_.step);
      const int64_t tokens = take_step(last);
      profiler_.after(state_.step, last);
      progress.update(state_.step, tokens, last_measure_, last_details_);

      if (is_due(long_run_.eval_steps) || last) validate(last);
      if (is_due(output_.save_steps) || state_.best.step == state_.step || (last && long_run_.save_last)) {
        checkpointer_->save(state_);
      }
      const Stopping::Verdict verdict = stopping_.agree(world_);
      if (last) break;
      if (verdict.reason_to_stop) return verdict.reason_to_stop;
      if (verdict.time_to_save) checkpointer_->save_by_clock(state_);
    }
    return std::nullopt;
  }

  // Returns its tokens. Its line of metrics is that of its first update, but for what the objective says later.
  int64_t take_step(bool last) {
    const Stopwatch clock;
    const Experience experience = method_->gather(engine(), job_.dataset(), feed_->next(), moment());
    if (folder_) folder_->log_rollouts(experience.rollouts);
    const Batch all(experience.samples);
    if (settings_.tuning.losses.language && all.labelled() == 0) {
      skip("none of its tokens carries loss");
      return all.tokens();
    }
    Scorer scorer(engine());
    const Lesson lesson = method_->prepare(experience, scorer);
    const double rate = settings_.schedule.at(state_.step - state_.schedule_start, steps_ - state_.schedule_start);
    Json line;
    for (int64_t update = 0; update < traits().updates_per_step; ++update) {
      const BatchMetrics metrics = engine().backward(lesson.batch, *lesson.objective,
                                                     {.last_before_step = true, .observer = lesson.routing.get()});
      if (!accepts(metrics)) break;
      const Json review = lesson.objective->review(metrics.logprobs());
      if (!traits().may_be_idle || engine().gradient_norm() > 0) liveness_.observe(lesson.batch, last);
      updating_ = true;
      const StepMetrics step = engine().step(rate);
      if (update == 0) line = line_of(all, metrics, step, rate);
      line.update(review);
    }
    if (updating_) record_step(std::move(line), experience, clock);
    return all.tokens();
  }

  void describe_data() {
    const Dataset& dataset = job_.dataset();
    const std::vector<int64_t> quotas = feed_->quotas();
    for (size_t index = 0; const Dataset::Source& source : dataset.sources()) {
      if (quotas.size() > 1) {
        log::info(source.name, ": an epoch makes ", counted(quotas[index], "draw"), " from its ",
                  counted(source.examples.size(), noun_of(dataset.example())), ".");
      }
      const int64_t taken = feed_->tokens_by_source()[index++];
      if (long_run_.continuation && taken == 0) log::info(source.name, " starts from its beginning.");
      if (long_run_.continuation && taken > 0) log::info(source.name, " goes on after ", counted(taken, "token"), ".");
    }
    const OrderSettings& order = settings_.order;
    log::info(counted(steps_, "step"), " of ",
              order.batch_tokens.empty() ? counted(order.batch_size, noun_of(dataset.example()))
                                         : "up to " + counted(order.examples_in_step(1), "token"),
              ", in micro-batches of up to ", counted(engine().micro_batch_tokens(), "token"), ", ",
              engine().describe_execution());
  }

  std::vector<Validation::Score> score() {
    std::vector<Validation::Score> scores = validation_.score(*method_, engine(), moment());
    if (!scores.empty()) require_unchanged_files();
    return scores;
  }

  void report(const std::vector<Validation::Score>& scores, const char* remark = "") {
    for (const Validation::Score& score : scores) {
      const Json& metrics = score.metrics;
      log::info(
          "step ", state_.step, remark, ": ", traits().measure, " ", fixed(metrics.at(traits().measure), 4),
          metrics.contains("accuracy") ? concat(", accuracy ", fixed(metrics["accuracy"], 3)) : "",
          metrics.contains("token_accuracy") ? concat(", token accuracy ", fixed(metrics["token_accuracy"], 3)) : "",
          " on ", score.set);
      if (!folder_) continue;
      Json line{{"step", state_.step}, {"eval_set", score.set}};
      for (const auto& item : metrics.items()) line["eval_" + item.key()] = item.value();
      if (const double objective = score.objective.value_or(NAN); !std::isnan(objective)) {
        line["eval_objective"] = objective;
      }
      folder_->log(line);
    }
  }

  bool evaluates_saved_files() {
    return !validation_.empty() && (settings_.job.model.dense || engine().loaded().is_rounded_when_saved(output_.type));
  }

  // The loss that a run ends on is that of the model which its user gets.
  void evaluate_saved_files(const fs::path& folder) {
    checkpointer_.reset();
    if (traits().has_reference && !validation_.has_scored()) score();
    ModelSettings as_served = settings_.job.model;
    as_served.dense = false;
    job_.load_result(folder, as_served);
    std::vector<Validation::Score> scores = score();
    scores.front().objective = ranked_objective_;
    report(scores, ", as saved");
  }

  void validate(bool last_step) {
    const bool reports = !last_step || !evaluates_saved_files();
    const bool ranks = long_run_.keep_best && state_.updates > 0;
    if (!reports && !ranks) return;
    std::vector<Validation::Score> scores = score();
    if (ranks) {
      rank(validation_.rank(scores.front(), *method_, engine()));
      ranked_objective_ = scores.front().objective;
    }
    if (reports) report(scores);
  }

  void rank(double loss) {
    const uint64_t yardstick = method_->yardstick();
    const Best candidate{state_.step, loss,
                         validation_.fingerprint() + (yardstick == 0 ? "" : concat("-", std::hex, yardstick))};
    const Best& best = state_.best;
    if (best.step > 0 && best.set != candidate.set) {
      log::warning("the set that decides what is best", yardstick == 0 ? "" : ", or a reward,", " has changed, so the ",
                   traits().measure, " of step ", best.step, " no longer counts.");
    }
    if (std::isfinite(candidate.loss) && (best.set != candidate.set || candidate.loss < best.loss)) {
      state_.best = candidate;
    }
  }

  // Before anything that has been computed from the model's files is used.
  void require_unchanged_files() {
    const Tensor changed = world_.all().all_reduce(index_tensor({changed_mapping() ? 1 : 0}), Reduction::kMax);
    if (changed.item<bool>()) world_.together(require_unchanged_mappings);
  }

  TrainResult stop(const std::string& reason) {
    log::info("Stopping ", reason, ", after step ", state_.step, ".");
    checkpointer_->save(state_);
    if (folder_) folder_->conclude(Outcome::kStopped, "Stopped " + reason);
    return {checkpointer_->latest(), state_.step, last_loss_, false};
  }

  // Whether the gradient is fit for an update. The loss and the norm are the same on all ranks, so they all agree.
  bool accepts(const BatchMetrics& metrics) {
    require_unchanged_files();
    const double norm = engine().gradient_norm();
    if (std::isfinite(metrics.whole_loss()) && std::isfinite(norm)) return true;
    engine().discard_gradients();
    const std::string reason =
        concat("its loss is ", metrics.whole_loss(), " and its gradient norm ", norm, ", and both must be finite");
    if (updating_) {
      log::warning("step ", state_.step, " ends before its last update: ", reason, ".");
      return false;
    }
    skip(reason);
    const bool gives_up = ++state_.failures_in_a_row >= kMostFailuresInARow;
    if (gives_up && folder_) folder_->conclude(Outcome::kFailed, "Ended by non-finite steps");
    require<SharedError>(
        !gives_up, "step ", state_.step, " is the last of ", kMostFailuresInARow,
        " in a row with a non-finite loss or norm. Lower --learning-rate, or check the model's weights.");
    return false;
  }

  Json line_of(const Batch& batch, const BatchMetrics& metrics, const StepMetrics& step, double rate) const {
    Json line{{"step", state_.step},   {"loss", metrics.loss()},   {"grad_norm", step.gradient_norm},
              {"learning_rate", rate}, {"tokens", batch.tokens()}, {"labelled_tokens", batch.labelled()}};
    line["epoch"] = feed_->epochs();
    if (job_.dataset().example() != Example::kPrompt) line["total_tokens"] = feed_->tokens();
    const std::vector<Dataset::Source>& sources = job_.dataset().sources();
    const std::vector<int64_t> taken = feed_->tokens_by_source();
    for (size_t index = 0; sources.size() > 1 && index < sources.size(); ++index) {
      line["tokens_by_dataset"][sources[index].name] = taken[index];
    }
    line.update(metrics.metrics());
    if (step.clipped_heads) line["clipped_heads"] = *step.clipped_heads;
    return line;
  }

  void record_step(Json line, const Experience& experience, const Stopwatch& clock) {
    updating_ = false;
    state_.updates = engine().updates();
    state_.failures_in_a_row = 0;
    settled_ = state_;
    line["step_seconds"] = clock.seconds();
    line.update(peak_memory());
    line.update(experience.metrics);
    last_loss_ = line.at("loss");
    last_measure_ = line.at(traits().measure);
    last_details_ = {concat("epoch ", fixed(line["epoch"], 2)),
                     concat("lr ", std::scientific, std::setprecision(1), line["learning_rate"].get<double>()),
                     concat("grad norm ", std::setprecision(3), line["grad_norm"].get<double>())};
    if (!folder_) return;
    folder_->log(line);
    on_step_(line);
  }

  // Of the largest rank.
  Json peak_memory() const {
    const int64_t on_device = gpu() != nullptr ? gpu()->module().peak_bytes() : 0;
    const Tensor peaks = world_.all().all_reduce(index_tensor({peak_memory_bytes(), on_device}), Reduction::kMax);
    Json memory{{"peak_memory_bytes", peaks[0].item<int64_t>()}};
    if (gpu() != nullptr) memory["peak_device_memory_bytes"] = peaks[1].item<int64_t>();
    return memory;
  }

  void skip(const std::string& reason) {
    log::warning("step ", state_.step, " changes nothing: ", reason, ".");
    if (folder_) folder_->log({{"step", state_.step}, {"skipped", reason}});
  }

  const TrainSettings& settings_;
  const OutputSettings& output_;
  const LongRunSettings& long_run_;
  World& world_;
  const StepListener& on_step_;
  Stopping stopping_;
  std::unique_ptr<RunFolder> folder_;  // on rank 0
  Job job_;
  Validation validation_;
  std::unique_ptr<Method> method_;
  std::unique_ptr<Feed> feed_;  // once the run's start is known
  int64_t steps_ = 0;
  Profiler profiler_;
  Liveness liveness_;
  RunRecord record_;
  std::unique_ptr<Checkpointer> checkpointer_;
  TrainerState state_;
  TrainerState settled_;   // after the last update
  bool updating_ = false;  // from the start of a step's first update to the end of its last
  std::optional<double> last_loss_;
  double last_measure_ = NAN;
  std::vector<std::string> last_details_;   // for the progress line
  std::optional<double> ranked_objective_;  // of the latest evaluation; the saved files cannot give it
};

}  // namespace

TrainResult train(const TrainSettings& settings, const OutputSettings& output, const LongRunSettings& long_run,
                  World& world, const StepListener& on_step) {
  return Trainer(settings, output, long_run, world, on_step).run();
}

}  // namespace gloam
