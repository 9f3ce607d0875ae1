#include "train/step.h"

#include "device/gpu.h"
#include "parallel/differentiable.h"
#include "train/schedule.h"
#include "train/stage_link.h"

namespace gloam {
namespace {

// What a unit's forward item leaves for its backward item.
struct Tape {
  State input;
  Tensor output;  // undefined if the unit is to be recomputed
  Choices choices;
};

// A pass between its first item and its last.
struct Flight {
  PackedPass packed;
  State state{};
  Tensor gradient{};  // of the output of the next unit to go backward
  std::vector<Tape> tapes{};
  std::pair<Tensor, Tensor> parked_selection{};  // the latest, and its copy on the host, which several tapes share
};

// Moves what a recomputation starts from to the host.
void park(Tape& tape, Flight& flight) {
  tape.input.hidden = park_on_host(tape.input.hidden);
  for (Tensor* selection : {&tape.input.selection, &tape.choices.selection}) {
    if (!selection->defined()) continue;
    auto& [latest, copy] = flight.parked_selection;
    if (!selection->is_same(latest)) copy = park_on_host(latest = *selection);
    *selection = copy;
  }
}

void unpark(Tape& tape) {
  for (Tensor* tensor : {&tape.input.hidden, &tape.input.selection, &tape.choices.selection}) {
    if (tensor->defined()) *tensor = tensor->to(compute_device(), tensor->scalar_type(), /*non_blocking=*/true);
  }
  tape.input.hidden.requires_grad_();
}

}  // namespace

// One step's items, on one rank.
class Stepper::Run {
 public:
  Run(Stepper& stepper, const Batch& batch, Predict predict, bool training, ChoiceObserver* observer)
      : model_(*stepper.model_),
        settings_(stepper.settings_),
        replicas_(stepper.replicas_),
        weight_stream_(stepper.weight_stream_),
        batch_(batch),
        predict_(predict),
        training_(training),
        observer_(observer),
        units_(model_.held_units()),
        passes_(pack(batch.lengths(), model_.mesh().data.size(), settings_.pass_tokens).at(model_.mesh().data.rank())),
        downstream_(model_.mesh().pipeline, +1),
        upstream_(model_.mesh().pipeline, -1),
        logprobs_(at::zeros({batch.tokens()}, at::device(compute_device()).dtype(at::kFloat))) {}

  // Returns the log-probabilities of the whole batch.
  Tensor execute() {
    const ops::KernelScope kernels(settings_.kernels, settings_.type);
    const at::AutoGradMode recording(training_);
    const std::vector<Item> items = schedule();
    for (auto item = items.begin(); item != items.end();) {
      const int64_t unit = item->unit;
      const auto next = std::find_if(item, items.end(), [unit](const Item& later) { return later.unit != unit; });
      weight_stream_.acquire(unit, next == items.end() ? std::nullopt : std::optional(next->unit));
      replicas_.gather_weights(unit);
      for (; item != next; ++item) item->backward ? backward(*item) : forward(*item);
      replicas_.release_weights(unit);
      weight_stream_.release(unit);
    }
    downstream_.flush();
    upstream_.flush();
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

  bool parks(int64_t unit) const { return training_ && settings_.offload.activations && is_layer(unit); }
  bool is_layer(int64_t unit) const { return 0 < unit && unit < model_.head_unit(); }

  void forward(const Item& item) {
    Flight& flight = item.unit == units_.begin ? take_off(item.pass) : flights_.at(item.pass);
    Tape tape{flight.state, {}, {}};
    if (training_ && item.unit > 0) tape.input.hidden = tape.input.hidden.detach().requires_grad_();
    const bool observed = observer_ != nullptr && is_layer(item.unit);
    if (observed) tape.choices = observer_->before(item.unit - 1, flight.packed);

    const bool keep_graph = training_ && !(is_layer(item.unit) && settings_.recompute == Recompute::kLayer);
    const at::AutoGradMode recording(keep_graph);
    flight.state = compute(item.unit, flight.packed, tape);
    if (observed) observer_->after(item.unit - 1, flight.packed, tape.choices);
    if (keep_graph) tape.output = flight.state.hidden;
    if (parks(item.unit)) park(tape, flight);
    if (training_) flight.tapes.push_back(std::move(tape));
    if (item.unit + 1 < units_.end) return;

    if (item.unit < model_.head_unit()) {
      const bool shared = model_.inherits_selection(item.unit);
      downstream_.send({flight.state.hidden, shared ? flight.state.selection : Tensor()});
    }
    flight.state = {};
    flight.parked_selection = {};
    if (!training_) flights_.erase(item.pass);
  }

  Flight& take_off(int64_t pass) {
    Flight flight{batch_.make_pass(passes_[pass], model_, settings_.attention, predict_)};
    if (units_.begin > 0) {
      const Tensors received = downstream_.receive(2);
      flight.state = {received[0], received[1]};
    }
    return flights_.emplace(pass, std::move(flight)).first->second;
  }

  // The head's "hidden" is its summed loss.
  State compute(int64_t unit, const PackedPass& packed, Tape& tape) const {
    const Decoder& decoder = model_.decoder();
    if (unit == 0) return {decoder.embedding.forward(packed.pass, settings_.type), {}};
    if (is_layer(unit)) return decoder.layers[unit - 1].forward(tape.input, packed.pass, tape.choices);
    const ops::HeadLoss head = decoder.head.loss(tape.input.hidden, packed.pass, packed.targets);
    if (model_.mesh().tensor.rank() == 0) {
      logprobs_.index_copy_(0, packed.batch_rows.index_select(0, packed.targets.rows), head.logprobs);
    }
    return {head.loss, {}};
  }

  void backward(const Item& item) {
    Flight& flight = flights_.at(item.pass);
    if (item.unit == model_.head_unit()) {
      flight.gradient = at::scalar_tensor(1.0 / static_cast<double>(batch_.labelled()), logprobs_.options());
    } else if (item.unit + 1 == units_.end) {
      flight.gradient = upstream_.receive(1).front();
    }
    Tape tape = std::move(flight.tapes.back());
    flight.tapes.pop_back();
    if (parks(item.unit)) unpark(tape);
    if (!tape.output.defined()) tape.output = compute(item.unit, flight.packed, tape).hidden;  // replays its choices
    if (tape.output.requires_grad()) backpropagate({tape.output}, {flight.gradient});  // a frozen embedding's does not
    replicas_.start_reducing(item.unit, item.pass + 1 == std::ssize(passes_));

    if (item.unit > 0) flight.gradient = tape.input.hidden.grad();
    if (item.unit > units_.begin) return;
    if (item.unit > 0) upstream_.send({flight.gradient});
    flights_.erase(item.pass);
  }

  const Model& model_;
  const ExecutionSettings& settings_;
  Replicas& replicas_;
  WeightStream& weight_stream_;
  const Batch& batch_;
  Predict predict_;
  bool training_;
  ChoiceObserver* observer_;
  Range units_;
  std::vector<PassMembers> passes_;
  StageLink downstream_;
  StageLink upstream_;
  Tensor logprobs_;
  std::map<int64_t, Flight> flights_;
};

std::string describe_execution(const ExecutionSettings& settings, const Mesh& mesh) {
  const ops::KernelScope kernels(settings.kernels, settings.type);
  return concat("in ", settings.type == at::kFloat ? "float32" : "bfloat16",
                settings.recompute == Recompute::kLayer ? " with recomputation" : "", " on ", mesh.describe(), " [",
                ops::describe_device(), "]");
}

Stepper::Stepper(Model& model, const ExecutionSettings& settings)
    : model_(&model), settings_(settings), replicas_(model), weight_stream_(model) {}

double Stepper::differentiate(const Batch& batch, ChoiceObserver* observer) {
  for (Parameter* parameter : model_->trained_parameters()) parameter->gradient.reset();
  const Tensor logprobs = Run(*this, batch, Predict::kLabels, /*training=*/true, observer).execute();
  return -logprobs.sum(at::kDouble).item<double>() / static_cast<double>(batch.labelled());
}

Tensor Stepper::score(const Batch& batch, Predict predict) {
  return Run(*this, batch, predict, /*training=*/false, nullptr).execute();
}

}  // namespace gloam
