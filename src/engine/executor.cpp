#include "engine/executor.h"

#include "device/gpu.h"
#include "engine/schedule.h"
#include "engine/stage_link.h"
#include "engine/starting_values.h"
#include "ops/timed_scope.h"
#include "parallel/differentiable.h"

namespace gloam {
namespace {

struct MtpStep {
  Choices choices;
  SideResults side;
  Tensor loss;  // undefined if the head does not run
};

// What a unit's forward item leaves for its backward item.
struct Tape {
  State input;
  std::optional<State> output{};  // nothing if the unit is to be recomputed
  Choices choices{};
  std::vector<MtpStep> mtp{};           // of the head's unit
  std::optional<c10::Event> fetched{};  // once what was parked is on its way back
};

// A micro-batch between its first item and its last.
struct MicroBatchState {
  std::shared_ptr<const LabelledMicroBatch> packed;
  State activations{};  // the input of the next unit to go forward
  Tensors gradients{};  // of the `differentiable_parts` of the output of the next unit to go backward
  std::vector<Tape> tapes{};
  std::pair<Tensor, Tensor> parked_selection{};  // the latest, and its copy on the host, which several tapes share
};

constexpr size_t kDifferentiableParts = 4;

// Any of them may be undefined.
Tensors differentiable_parts(const State& state) {
  return {state.hidden, state.scoring.queries, state.scoring.weights, state.scoring.keys};
}

// Skips outputs that are absent, got no gradient, or depend on nothing that trains, as a frozen embedding's.
void backpropagate_where_possible(const Tensors& outputs, const Tensors& gradients) {
  Tensors roots;
  Tensors root_gradients;
  for (size_t index = 0; index < outputs.size(); ++index) {
    if (!outputs[index].defined() || !outputs[index].requires_grad() || !gradients[index].defined()) continue;
    roots.push_back(outputs[index]);
    root_gradients.push_back(gradients[index]);
  }
  if (!roots.empty()) backpropagate(roots, root_gradients);
}

// The first unit whose input needs a gradient. It is the same on every rank, as all declare every parameter.
int64_t first_differentiated_unit(const Model& model) {
  int64_t first = model.head_unit();
  for (const Parameter& parameter : model.registry().parameters) {
    if (parameter.trainable) first = std::min(first, parameter.unit);
  }
  // Ranks that split a layer must run the same collectives backward, whichever of its parameters each holds. A gradient
  // for the input ensures that, though nothing below trains.
  const Mesh& mesh = model.mesh();
  return mesh.tensor.alone() && mesh.context.alone() && mesh.expert.alone() ? first + 1 : first;
}

// Moves what a recomputation starts from to the host.
void park(Parking& parking, Tape& tape, MicroBatchState& state) {
  tape.input.hidden = parking.park(tape.input.hidden);
  for (Tensor* selection : {&tape.input.selection, &tape.choices.selection}) {
    if (!selection->defined()) continue;
    auto& [latest, copy] = state.parked_selection;
    if (!selection->is_same(latest)) copy = parking.park(latest = *selection);
    *selection = copy;
  }
}

// Starts to bring it back, unless that is under way.
const c10::Event& unpark(Parking& parking, Tape& tape) {
  if (!tape.fetched) {
    tape.fetched = parking.start_fetch({&tape.input.hidden, &tape.input.selection, &tape.choices.selection});
  }
  return *tape.fetched;
}

}  // namespace

// The items of one piece of work, on one rank.
class Executor::Run {
 public:
  Run(Executor& executor, const Work& work)
      : executor_(executor),
        model_(executor.loaded_.model()),
        settings_(executor.settings_),
        work_(work),
        training_(work.backward),
        units_(model_.held_units()),
        downstream_(model_.mesh().pipeline, +1),
        upstream_(model_.mesh().pipeline, -1) {
    for (const std::string& pattern : work.index_patterns) {
      first_units_.push_back(std::ranges::mismatch(pattern, work.index_patterns.front()).in1 - pattern.begin() + 1);
    }
  }

  void execute() {
    const at::AutoGradMode recording(training_);
    const std::vector<Item> items = schedule();
    for (auto item = items.begin(); item != items.end();) {
      const int64_t unit = item->unit;
      const auto next = std::find_if(item, items.end(), [unit](const Item& later) { return later.unit != unit; });
      const std::optional<int64_t> next_unit = next == items.end() ? std::nullopt : std::optional(next->unit);
      executor_.weight_stream_.acquire(unit, next_unit);
      executor_.replicas_.gather_weights(unit, next_unit);
      std::optional<StartingValues> starting_values;
      if (work_.starting_values) starting_values.emplace(executor_.loaded_, unit);
      for (; item != next; ++item) {
        item->backward ? backward(*item, item + 1 == items.end() ? nullptr : &item[1]) : forward(*item);
      }
      starting_values.reset();
      executor_.replicas_.release_weights(unit);
      executor_.weight_stream_.release(unit);
    }
    downstream_.flush();
    upstream_.flush();
  }

 private:
  std::vector<Item> schedule() const {
    const Group& pipeline = model_.mesh().pipeline;
    const int64_t count = work_.micro_batches;
    const int64_t later_stages = pipeline.size() - 1 - pipeline.rank();
    if (has_variants()) return variants_schedule(count, units_, first_units_);
    const bool fetches_weights = settings_.offload.base || work_.starting_values || work_.by_unit;
    if (fetches_weights && !work_.one_at_a_time) return schedule_by_unit(count, units_, training_, later_stages == 0);
    return training_ ? training_schedule(count, units_, later_stages) : inference_schedule(count, units_);
  }

  bool has_variants() const { return !first_units_.empty(); }
  bool parks(int64_t unit) const { return training_ && executor_.parking_ != nullptr && is_layer(unit); }
  bool is_layer(int64_t unit) const { return 0 < unit && unit < model_.head_unit(); }

  std::string name_of(int64_t unit) const {
    if (is_layer(unit)) return concat("layer.", unit - 1);
    return unit == 0 ? "embedding" : "head";
  }

  // A variant that leaves variant 0 on this stage starts from that one's activations.
  MicroBatchState& state_of(const Item& item) {
    if (item.variant == 0 || item.unit != first_units_[item.variant]) return started(item.micro_batch, item.variant);
    const MicroBatchState& original = started(item.micro_batch, 0);
    return states_[{item.micro_batch, item.variant}] = {original.packed, original.activations};
  }

  MicroBatchState& started(int64_t micro_batch, int64_t variant) {
    MicroBatchState& state = states_[{micro_batch, variant}];
    if (state.packed) return state;
    state.packed = std::make_shared<const LabelledMicroBatch>(work_.pack(micro_batch));
    if (units_.begin > 0) {
      const Tensors parts = downstream_.receive(kDifferentiableParts + 1);
      upstream_.send_held();
      state.activations = {parts[0], parts.back(), {parts[1], parts[2], parts[3]}};
    }
    return state;
  }

  DropoutScope dropout_for(const LabelledMicroBatch& packed) const {
    return {executor_.loaded_.model().registry().dropout_tokens,
            {packed.inputs.dropout_seeds, packed.inputs.layout.own_rows()}};
  }

  Choices imposed_choices(int64_t layer, const LabelledMicroBatch& packed) const {
    return work_.observer != nullptr ? work_.observer->before(layer, packed) : Choices();
  }

  Choices choices_for(const Item& item, const MicroBatchState& state) const {
    if (!is_layer(item.unit)) return {};
    Choices choices = imposed_choices(item.unit - 1, *state.packed);
    if (training_ && settings_.recompute == Recompute::kPartial) choices.memo = std::make_shared<ops::Memo>();
    // A layer that is handed a selection does not run its indexer.
    if (has_variants() && work_.index_patterns[item.variant][item.unit - 1] == 'S') {
      choices.selection = state.activations.selection;
    }
    return choices;
  }

  void forward(const Item& item) {
    const ops::TimedScope timed("forward");
    MicroBatchState& state = state_of(item);
    const DropoutScope dropout = dropout_for(*state.packed);
    Tape tape{.input = state.activations, .choices = choices_for(item, state)};

    const bool keep_graph = training_ && (!is_layer(item.unit) || settings_.recompute == Recompute::kNone);
    const at::AutoGradMode recording(keep_graph);
    const State output = compute(item, *state.packed, tape);
    state.activations = {output.hidden, {}};
    if (has_variants() || model_.inherits_selection(item.unit)) {
      state.activations = {output.hidden, output.selection, output.scoring};
    }
    if (work_.observer != nullptr && is_layer(item.unit)) {
      work_.observer->after(item.unit - 1, *state.packed, tape.choices);
    }
    if (!training_ && work_.metrics != nullptr) count_side_results(item, *state.packed, output, tape);
    // A frozen embedding has no graph, and keeping its output would hold the first layer's input on the device.
    if (keep_graph) tape.output = item.unit > 0 || output.hidden.requires_grad() ? output : State{};
    if (parks(item.unit)) park(*executor_.parking_, tape, state);
    if (training_) state.tapes.push_back(std::move(tape));
    if (item.unit + 1 < units_.end) return;

    if (item.unit < model_.head_unit()) {
      Tensors parts = differentiable_parts(state.activations);
      parts.push_back(state.activations.selection);
      downstream_.send(parts);
    }
    state.activations = {};
    state.parked_selection = {};
    if (!training_) states_.erase({item.micro_batch, item.variant});
  }

  // Cuts the graph before a unit. No gradient goes through the hidden state when the indexers train alone, or below
  // the first unit that trains.
  void make_leaves(State& input, int64_t unit) const {
    const bool through_hidden = work_.head && unit >= executor_.first_differentiated_unit_;
    for (Tensor* part : {&input.hidden, &input.scoring.queries, &input.scoring.weights, &input.scoring.keys}) {
      if (part->defined()) *part = part->detach().requires_grad_(part != &input.hidden || through_hidden);
    }
  }

  State compute(const Item& item, const LabelledMicroBatch& packed, Tape& tape) const {
    const ops::TimedScope timed(name_of(item.unit));
    if (training_) make_leaves(tape.input, item.unit);
    const Decoder& decoder = model_.decoder();
    if (item.unit == 0) return {decoder.embedding.forward(packed.inputs, settings_.type), {}};
    if (is_layer(item.unit)) return decoder.layers[item.unit - 1].forward(tape.input, packed.inputs, tape.choices);
    return work_.head || !packed.mtp.empty() ? compute_head(item, packed, tape) : State{};
  }

  // Its "hidden" is the summed loss.
  State compute_head(const Item& item, const LabelledMicroBatch& packed, Tape& tape) const {
    const Decoder& decoder = model_.decoder();
    Tensor features = decoder.head.features(tape.input.hidden);
    const Tensor loss = work_.head ? work_.head(packed, features, item.variant) : Tensor();
    if (!decoder.mtp) return {loss, {}};

    for (const MtpInputs& given : packed.mtp) {
      const ops::TimedScope timed("mtp");
      const MicroBatch& inputs = given.inputs;
      const int64_t layer = model_.layers() + std::ssize(tape.mtp);
      MtpStep& step = tape.mtp.emplace_back(MtpStep{imposed_choices(layer, packed), {}, {}});
      const State drafted =
          decoder.mtp->forward(features, decoder.embedding.look_up(inputs, settings_.type),
                               rows_of(given.real_rows, inputs.layout.resident_rows()), inputs, step.choices);
      if (work_.observer != nullptr) work_.observer->after(layer, packed, step.choices);
      features = drafted.hidden;
      step.side = drafted.side;
      const auto weigh = [&](const Tensor& /*logprobs*/, Range rows) {
        return given.weights.defined() ? rows_of(given.weights, rows) : given.weights;
      };
      if (work_.head) {
        step.loss = decoder.head.loss(features, inputs, given.targets.rows, {given.targets.ids, 1, weigh}).loss;
      }
    }
    return {loss, {}};
  }

  // Once for each unit and micro-batch. Returns the terms that they add to the loss.
  std::vector<BatchMetrics::Term> count_side_results(const Item& item, const LabelledMicroBatch& packed,
                                                     const State& output, const Tape& tape) const {
    if (is_layer(item.unit)) return work_.metrics->add_layer(item.unit - 1, packed, output.side, tape.choices, {});
    std::vector<BatchMetrics::Term> terms;
    for (int64_t layer = model_.layers(); const MtpStep& step : tape.mtp) {
      std::ranges::copy(work_.metrics->add_layer(layer++, packed, step.side, step.choices, step.loss),
                        std::back_inserter(terms));
    }
    return terms;
  }

  // The next layer's tape comes back while this layer computes. None does beside the head, whose logits make that the
  // fullest moment.
  Tape take_tape(const Item& item, const Item* next) {
    std::vector<Tape>& tapes = state_of(item).tapes;
    Tape tape = std::move(tapes.back());
    tapes.pop_back();
    if (!parks(item.unit)) return tape;
    Parking& parking = *executor_.parking_;
    parking.hand_over(unpark(parking, tape));
    if (next != nullptr && next->backward && parks(next->unit)) unpark(parking, state_of(*next).tapes.back());
    return tape;
  }

  // A unit has one backward item for each micro-batch, recomputed or not, so this is where its side results count.
  void backward(const Item& item, const Item* next) {
    const ops::TimedScope timed("backward");
    MicroBatchState& state = state_of(item);
    const DropoutScope dropout = dropout_for(*state.packed);
    if (item.unit == model_.head_unit()) {
      state.gradients = {scalar(work_.loss_scale)};
    } else if (item.unit + 1 == units_.end) {
      state.gradients = upstream_.receive(kDifferentiableParts);
    }
    Tape tape = take_tape(item, next);
    if (tape.choices.memo) tape.choices.memo->begin_replay();
    const State output = tape.output ? *tape.output : compute(item, *state.packed, tape);  // replays its choices

    Tensors outputs = differentiable_parts(output);
    Tensors gradients = std::exchange(state.gradients, {});
    outputs.resize(gradients.size());
    for (const auto& [sum, weight] : count_side_results(item, *state.packed, output, tape)) {
      outputs.push_back(sum);
      gradients.push_back(scalar(weight));
    }
    backpropagate_where_possible(outputs, gradients);
    executor_.replicas_.add_gradients(item.unit,
                                      work_.last_before_update && item.micro_batch + 1 == work_.micro_batches);

    for (const Tensor& leaf : differentiable_parts(tape.input)) {
      state.gradients.push_back(leaf.defined() ? leaf.grad() : leaf);
    }
    if (item.unit > units_.begin) return;
    if (item.unit > 0) item.holds_gradients ? upstream_.hold(state.gradients) : upstream_.send(state.gradients);
    states_.erase({item.micro_batch, item.variant});
  }

  static Tensor scalar(double value) {
    return at::scalar_tensor(value, at::device(compute_device()).dtype(at::kFloat));
  }

  Executor& executor_;
  const Model& model_;
  const ExecutionSettings& settings_;
  const Work& work_;
  bool training_;
  Range units_;
  std::vector<int64_t> first_units_;  // by variant
  StageLink downstream_;
  StageLink upstream_;
  std::map<std::pair<int64_t, int64_t>, MicroBatchState> states_;  // by micro-batch and variant
};

Executor::Executor(LoadedModel& loaded, const ExecutionSettings& settings)
    : loaded_(loaded),
      settings_(settings),
      first_differentiated_unit_(first_differentiated_unit(loaded.model())),
      replicas_(loaded.model()),
      weight_stream_(loaded.model()),
      parking_(settings.offload.activations ? std::make_unique<Parking>(compute_device()) : nullptr) {}

void Executor::require_uninterrupted() const {
  require(!interrupted_,
          "an error ended an earlier call of this engine halfway. It can still be saved, but not compute.");
}

Replicas& Executor::replicas() {
  require_uninterrupted();
  return replicas_;
}

void Executor::run(const Work& work) {
  require_uninterrupted();
  Model& model = loaded_.model();
  // The cache would hold whole what --zero 3 shards, and it knows factors by their address, which must last.
  const bool caches_factors = model.mesh().settings.zero < 3 && !work.starting_values;
  model.set_backend({settings_.kernels, settings_.type, caches_factors ? &factors_ : nullptr});
  weight_stream_.set_read_ahead(!work.few_tokens);
  interrupted_ = true;
  Run(*this, work).execute();
  interrupted_ = false;
  factors_.clear();
}

}  // namespace gloam
