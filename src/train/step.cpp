#include "train/step.h"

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
};

}  // namespace

// One step's items, on one rank.
class Stepper::Run {
 public:
  Run(Stepper& stepper, const Batch& batch, Predict predict, bool training, ChoiceObserver* observer)
      : model_(*stepper.model_),
        settings_(stepper.settings_),
        replicas_(stepper.replicas_),
        batch_(batch),
        predict_(predict),
        training_(training),
        observer_(observer),
        units_(model_.held_units()),
        passes_(pack(batch.lengths(), model_.mesh().data.size(), settings_.pass_tokens).at(model_.mesh().data.rank())),
        downstream_(model_.mesh().pipeline, +1),
        upstream_(model_.mesh().pipeline, -1),
        logprobs_(at::zeros({batch.tokens()}, at::kFloat)) {}

  // Returns the log-probabilities of the whole batch.
  Tensor execute() {
    const ops::KernelScope kernels(settings_.kernels);
    const at::AutoGradMode recording(training_);
    const Group& pipeline = model_.mesh().pipeline;
    const int64_t passes = std::ssize(passes_);
    for (const Item& item : training_ ? training_schedule(passes, units_, pipeline.size() - 1 - pipeline.rank())
                                      : inference_schedule(passes, units_)) {
      replicas_.gather_weights(item.unit);
      item.backward ? backward(item) : forward(item);
      replicas_.release_weights(item.unit);
    }
    downstream_.flush();
    upstream_.flush();
    if (training_) replicas_.finish_reducing();
    return model_.mesh().all.all_reduce(logprobs_);  // exact, since one rank has each entry and the others 0
  }

 private:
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
    if (training_) flight.tapes.push_back(std::move(tape));
    if (item.unit + 1 < units_.end) return;

    if (item.unit < model_.head_unit()) {
      const bool shared = model_.inherits_selection(item.unit);
      downstream_.send({flight.state.hidden, shared ? flight.state.selection : Tensor()});
    }
    flight.state = {};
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
      flight.gradient = at::scalar_tensor(1.0 / static_cast<double>(batch_.labelled()), at::kFloat);
    } else if (item.unit + 1 == units_.end) {
      flight.gradient = upstream_.receive(1).front();
    }
    Tape tape = std::move(flight.tapes.back());
    flight.tapes.pop_back();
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
  const ops::KernelScope kernels(settings.kernels);
  return concat("in ", settings.type == at::kFloat ? "float32" : "bfloat16",
                settings.recompute == Recompute::kLayer ? " with recomputation" : "", " on ", mesh.describe(), " [",
                ops::describe_cpu(), "]");
}

Stepper::Stepper(Model& model, const ExecutionSettings& settings)
    : model_(&model), settings_(settings), replicas_(model) {}

double Stepper::differentiate(const Batch& batch, ChoiceObserver* observer) {
  for (Parameter* parameter : model_->trained_parameters()) parameter->gradient.reset();
  const Tensor logprobs = Run(*this, batch, Predict::kLabels, /*training=*/true, observer).execute();
  return -logprobs.sum(at::kDouble).item<double>() / static_cast<double>(batch.labelled());
}

Tensor Stepper::score(const Batch& batch, Predict predict) {
  return Run(*this, batch, predict, /*training=*/false, nullptr).execute();
}

}  // namespace gloam
