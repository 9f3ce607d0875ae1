#include "engine/executor.h"

#include "device/gpu.h"
#include "ops/gpu/operands.h"
#include "ops/timed_scope.h"
#include "parallel/differentiable.h"
#include "plan/micro_batch_size.h"
#include "engine/schedule.h"
#include "engine/stage_link.h"

namespace gloam {
namespace {

// What a unit's forward item leaves for its backward item.
struct Tape {
  State input;
  std::optional<State> output{};  // nothing if the unit is to be recomputed
  Choices choices{};
  ops::Memo memo{};
  Tensor mtp_loss{};                    // of the head's unit
  std::optional<c10::Event> fetched{};  // once what was parked is on its way back
};

// A pass between its first item and its last.
struct Flight {
  PackedPass packed;
  State state{};
  Tensors gradients{};  // of the `differentiable_parts` of the output of the next unit to go backward
  std::vector<Tape> tapes{};
  std::pair<Tensor, Tensor> parked_selection{};  // the latest, and its copy on the host, which several tapes share
};

constexpr size_t kDifferentiableParts = 4;

// Any of them may be undefined.
Tensors differentiable_parts(const State& state) {
  return {state.hidden, state.scoring.queries, state.scoring.weights, state.scoring.keys};
}

// Passes over outputs that are absent, got no gradient, or depend on nothing that trains, as a frozen embedding's.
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

// The same on every rank, as all declare every parameter.
int64_t first_trained_unit(const Model& model) {
  int64_t first = model.head_unit();
  for (const Parameter& parameter : model.registry().parameters) {
    if (parameter.trainable) first = std::min(first, parameter.unit);
  }
  return first;
}

// Moves what a recomputation starts from to the host.
void park(Parking& parking, Tape& tape, Flight& flight) {
  tape.input.hidden = parking.park(tape.input.hidden);
  for (Tensor* selection : {&tape.input.selection, &tape.choices.selection}) {
    if (!selection->defined()) continue;
    auto& [latest, copy] = flight.parked_selection;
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

// One step's items, on one rank.
class Stepper::Run {
 public:
  // Without a tally it runs only forward.
  Run(Stepper& stepper, const Batch& batch, Predict predict, Tally* tally, ChoiceObserver* observer)
      : model_(*stepper.model_),
        settings_(stepper.settings_),
        replicas_(stepper.replicas_),
        weight_stream_(stepper.weight_stream_),
        parking_(stepper.parking_.get()),
        batch_(batch),
        predict_(predict),
        training_(tally != nullptr),
        tally_(tally),
        observer_(observer),
        units_(model_.held_units()),
        first_trained_unit_(first_trained_unit(model_)),
        passes_(pack(batch.lengths(), model_.mesh().data.size(), pass_tokens(settings_, model_))
                    .at(model_.mesh().data.rank())),
        downstream_(model_.mesh().pipeline, +1),
        upstream_(model_.mesh().pipeline, -1),
        logprobs_(at::zeros({batch.tokens()}, at::device(compute_device()).dtype(at::kFloat))) {}

  // Returns the log-probabilities of the whole batch.
  Tensor execute() {
    const ops::KernelScope kernels(settings_.kernels, settings_.type);
    const at::AutoGradMode recording(training_);
    std::optional<ops::FactorCache> factors;  // it would hold whole what --zero 3 shards
    if (model_.mesh().settings.zero < 3) factors.emplace();
    const std::vector<Item> items = schedule();
    for (auto item = items.begin(); item != items.end();) {
      const int64_t unit = item->unit;
      const auto next = std::find_if(item, items.end(), [unit](const Item& later) { return later.unit != unit; });
      const std::optional<int64_t> next_unit = next == items.end() ? std::nullopt : std::optional(next->unit);
      weight_stream_.acquire(unit, next_unit);
      replicas_.gather_weights(unit, next_unit);
      for (; item != next; ++item) {
        item->backward ? backward(*item, item + 1 == items.end() ? nullptr : &item[1]) : forward(*item);
      }
      replicas_.release_weights(unit);
      weight_stream_.release(unit);
    }
    downstream_.flush();
    upstream_.flush();
    const ops::TimedScope timed("reduce");
    if (training_) replicas_.finish_reducing();
    return model_.mesh().all.all_reduce(logprobs_.cpu());  // exact, since one rank has each entry and the others 0
  }

 private:
  std::vector<Item> schedule() const {
    const Group& pipeline = model_.mesh().pipeline;
    const int64_t passes = std::ssize(passes_);
    const int64_t later_stages = pipeline.size() - 1 - pipeline.rank();
    if (settings_.offload.base) return schedule_by_unit(passes, units_, training_, later_stages == 0);
    return training_ ? training_schedule(passes, units_, later_stages) : inference_schedule(passes, units_);
  }

  bool parks(int64_t unit) const { return training_ && parking_ != nullptr && is_layer(unit); }
  bool is_layer(int64_t unit) const { return 0 < unit && unit < model_.head_unit(); }
  // The head's unit has one too, if the MTP block is in use.
  bool has_layer(int64_t unit) const { return 0 < unit && unit <= model_.layers_in_use(); }
  bool predicts() const { return !training_ || tally_->objective().language; }

  std::string name_of(int64_t unit) const {
    if (is_layer(unit)) return concat("layer.", unit - 1);
    return unit == 0 ? "embedding" : "head";
  }

  void forward(const Item& item) {
    const ops::TimedScope timed("forward");
    Flight& flight = item.unit == units_.begin ? take_off(item.pass) : flights_.at(item.pass);
    Tape tape{flight.state};
    const bool observed = observer_ != nullptr && has_layer(item.unit);
    if (observed) tape.choices = observer_->before(item.unit - 1, flight.packed);

    const bool keep_graph = training_ && (!is_layer(item.unit) || settings_.recompute == Recompute::kNone);
    const at::AutoGradMode recording(keep_graph);
    const State output = compute(item.unit, flight.packed, tape);
    flight.state = {output.hidden, {}};
    if (model_.inherits_selection(item.unit)) flight.state = {output.hidden, output.selection, output.scoring};
    if (observed) observer_->after(item.unit - 1, flight.packed, tape.choices);
    // A frozen embedding has no graph, and keeping its output would hold the first layer's input on the device.
    if (keep_graph) tape.output = item.unit > 0 || output.hidden.requires_grad() ? output : State{};
    if (parks(item.unit)) park(*parking_, tape, flight);
    if (training_) flight.tapes.push_back(std::move(tape));
    if (item.unit + 1 < units_.end) return;

    if (item.unit < model_.head_unit()) {
      Tensors parts = differentiable_parts(flight.state);
      parts.push_back(flight.state.selection);
      downstream_.send(parts);
    }
    flight.state = {};
    flight.parked_selection = {};
    if (!training_) flights_.erase(item.pass);
  }

  Flight& take_off(int64_t pass) {
    Flight flight{batch_.make_pass(passes_[pass], model_, settings_.attention, predict_)};
    if (training_) tally_->ask_for_side_results(flight.packed);
    if (units_.begin > 0) {
      const Tensors parts = downstream_.receive(kDifferentiableParts + 1);
      upstream_.send_held();
      flight.state = {parts[0], parts.back(), {parts[1], parts[2], parts[3]}};
    }
    return flights_.emplace(pass, std::move(flight)).first->second;
  }

  // Cuts the graph before a unit. No gradient goes through the hidden state when the indexers train alone, or below
  // the first unit that trains.
  void make_leaves(State& input, int64_t unit) const {
    const bool through_hidden = predicts() && unit >= first_trained_unit_;
    for (Tensor* part : {&input.hidden, &input.scoring.queries, &input.scoring.weights, &input.scoring.keys}) {
      if (part->defined()) *part = part->detach().requires_grad_(part != &input.hidden || through_hidden);
    }
  }

  State compute(int64_t unit, PackedPass& packed, Tape& tape) const {
    const ops::TimedScope timed(name_of(unit));
    if (training_) make_leaves(tape.input, unit);
    packed.pass.memo = training_ && is_layer(unit) && settings_.recompute == Recompute::kPartial ? &tape.memo : nullptr;
    packed.pass.nested = training_ && is_layer(unit) && settings_.recompute == Recompute::kNested;
    const Decoder& decoder = model_.decoder();
    if (unit == 0) return {decoder.embedding.forward(packed.pass, settings_.type), {}};
    if (is_layer(unit)) return decoder.layers[unit - 1].forward(tape.input, packed.pass, tape.choices);
    return predicts() ? compute_head(packed, tape) : State{};
  }

  // Its "hidden" is the summed loss, and its side results are the MTP block's.
  State compute_head(const PackedPass& packed, Tape& tape) const {
    const Decoder& decoder = model_.decoder();
    const Tensor features = decoder.head.features(tape.input.hidden);
    const ops::HeadLoss head = decoder.head.loss(features, packed.pass, packed.targets);
    if (model_.mesh().tensor.rank() == 0) {
      logprobs_.index_copy_(0, packed.batch_rows.index_select(0, packed.targets.rows), head.logprobs);
    }
    if (!training_ || !decoder.mtp || !packed.mtp) return {head.loss, {}};

    const ops::TimedScope timed("mtp");
    const Pass& pass = packed.mtp->pass;
    const State drafted =
        decoder.mtp->forward(features, decoder.embedding.look_up(pass, settings_.type),
                             rows_of(packed.mtp->real_rows, pass.layout.resident_rows()), pass, tape.choices);
    tape.mtp_loss = decoder.head.loss(drafted.hidden, pass, packed.mtp->targets).loss;
    return {head.loss, {}, {}, drafted.side};
  }

  // The next layer's tape comes back while this layer computes. None does beside the head, whose logits make that the
  // fullest moment.
  Tape take_tape(const Item& item, const Item* next) {
    std::vector<Tape>& tapes = flights_.at(item.pass).tapes;
    Tape tape = std::move(tapes.back());
    tapes.pop_back();
    if (!parks(item.unit)) return tape;
    parking_->hand_over(unpark(*parking_, tape));
    if (next != nullptr && next->backward && parks(next->unit)) unpark(*parking_, flights_.at(next->pass).tapes.back());
    return tape;
  }

  // A unit has one backward item for each pass, recomputed or not, so this is where its side results are counted.
  void backward(const Item& item, const Item* next) {
    const ops::TimedScope timed("backward");
    Flight& flight = flights_.at(item.pass);
    if (item.unit == model_.head_unit()) {
      flight.gradients = {scalar(1.0 / static_cast<double>(batch_.labelled()))};
    } else if (item.unit + 1 == units_.end) {
      flight.gradients = upstream_.receive(kDifferentiableParts);
    }
    Tape tape = take_tape(item, next);
    tape.memo.begin_replay();
    const State output = tape.output ? *tape.output : compute(item.unit, flight.packed, tape);  // replays its choices

    Tensors outputs = differentiable_parts(output);
    Tensors gradients = std::exchange(flight.gradients, {});
    outputs.resize(gradients.size());
    if (has_layer(item.unit)) {
      tally_->add_layer(item.unit - 1, flight.packed, output.side, tape.choices, tape.mtp_loss);
      outputs.insert(outputs.end(), {output.side.indexer_loss, tape.mtp_loss});
      gradients.insert(gradients.end(), {scalar(tally_->indexer_weight(item.unit - 1)), scalar(tally_->mtp_weight())});
    }
    backpropagate_where_possible(outputs, gradients);
    replicas_.start_reducing(item.unit, item.pass + 1 == std::ssize(passes_));

    for (const Tensor& leaf : differentiable_parts(tape.input)) {
      flight.gradients.push_back(leaf.defined() ? leaf.grad() : leaf);
    }
    if (item.unit > units_.begin) return;
    if (item.unit > 0) item.holds_gradients ? upstream_.hold(flight.gradients) : upstream_.send(flight.gradients);
    flights_.erase(item.pass);
  }

  Tensor scalar(double value) const { return at::scalar_tensor(value, logprobs_.options()); }

  const Model& model_;
  const ExecutionSettings& settings_;
  Replicas& replicas_;
  WeightStream& weight_stream_;
  Parking* parking_;
  const Batch& batch_;
  Predict predict_;
  bool training_;
  Tally* tally_;
  ChoiceObserver* observer_;
  Range units_;
  int64_t first_trained_unit_;
  std::vector<PassMembers> passes_;
  StageLink downstream_;
  StageLink upstream_;
  Tensor logprobs_;
  std::map<int64_t, Flight> flights_;
};

std::string describe_execution(const ExecutionSettings& settings, const Mesh& mesh) {
  const ops::KernelScope kernels(settings.kernels, settings.type);
  return concat("in ", dtype_name(settings.type),
                settings.recompute == Recompute::kPartial ? " with partial recomputation" : "",
                settings.recompute == Recompute::kLayer ? " with recomputation" : "",
                settings.recompute == Recompute::kNested ? " with nested recomputation" : "", " on ", mesh.describe(),
                " [", ops::describe_device(), "]");
}

Stepper::Stepper(Model& model, const ExecutionSettings& settings)
    : model_(&model),
      settings_(settings),
      replicas_(model),
      weight_stream_(model),
      parking_(settings.offload.activations ? std::make_unique<Parking>(compute_device()) : nullptr) {}

Tally Stepper::differentiate(const Batch& batch, const Objective& objective, ChoiceObserver* observer) {
  for (Parameter* parameter : as_stacked(model_->trained_parameters())) parameter->gradient.reset();
  Tally tally(*model_, objective, batch);
  const Tensor logprobs = Run(*this, batch, Predict::kLabels, &tally, observer).execute();
  tally.finish(-logprobs.sum(at::kDouble).item<double>() / static_cast<double>(batch.labelled()));
  return tally;
}

Tensor Stepper::score(const Batch& batch, Predict predict) {
  return Run(*this, batch, predict, nullptr, nullptr).execute();
}

}  // namespace gloam
