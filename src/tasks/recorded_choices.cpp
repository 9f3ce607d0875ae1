#include "tasks/recorded_choices.h"

namespace gloam {
namespace {

constexpr int64_t kUnrecorded = -1;  // no choice is below it, so a maximum over ranks keeps what any rank recorded

void record(Tensor& recorded, int64_t tokens, const Tensor& batch_rows, const Tensor& choice) {
  if (!choice.defined()) return;
  if (!recorded.defined()) recorded = at::full({tokens, choice.size(1)}, kUnrecorded, choice.scalar_type());
  recorded.index_copy_(0, batch_rows.cpu(), choice.cpu());
}

void join_ranks(Tensor& recorded, int64_t tokens, at::ScalarType type, const Group& ranks) {
  const auto width =
      ranks.all_reduce(index_tensor({recorded.defined() ? recorded.size(1) : 0}), Reduction::kMax).item<int64_t>();
  if (width > 0) {
    recorded =
        ranks.all_reduce(recorded.defined() ? recorded : at::full({tokens, width}, kUnrecorded, type), Reduction::kMax);
  }
}

}  // namespace

Choices ChoiceRecorder::before(int64_t layer, const LabelledMicroBatch& packed) {
  return imposer_ != nullptr ? imposer_->before(layer, packed) : Choices();
}

void ChoiceRecorder::after(int64_t layer, const LabelledMicroBatch& packed, const Choices& choices) {
  record(choices_[layer].selection, tokens_, packed.batch_rows, choices.selection);
  const Tensor own_rows = rows_of(packed.batch_rows, packed.inputs.layout.own_rows());
  record(choices_[layer].experts, tokens_, own_rows, choices.experts);
  record(choices_[layer].favourites, tokens_, own_rows, choices.favourites);
}

RecordedChoices ChoiceRecorder::finish(const Group& all_ranks) {
  for (Choices& recorded : choices_) {
    join_ranks(recorded.selection, tokens_, at::kInt, all_ranks);
    join_ranks(recorded.experts, tokens_, at::kLong, all_ranks);
    join_ranks(recorded.favourites, tokens_, at::kLong, all_ranks);
  }
  return choices_;
}

Choices ChoiceReplayer::before(int64_t layer, const LabelledMicroBatch& packed) {
  const Choices& recorded = (*choices_)[layer];
  Choices choices{.selection = {}, .experts = {}, .audit = true};
  const at::Device device = packed.batch_rows.device();
  const auto rows_of_micro_batch = [&](const Tensor& all) {
    return all.index_select(0, packed.batch_rows.cpu()).to(device);
  };
  if (recorded.experts.defined()) choices.experts = rows_of_micro_batch(recorded.experts);
  if (recorded.favourites.defined()) choices.favourites = rows_of_micro_batch(recorded.favourites);
  if (recorded.selection.defined() && packed.inputs.layout.longest_sample() > recorded.selection.size(1)) {
    choices.selection = rows_of_micro_batch(recorded.selection);
    // A selection that looks ahead cannot be attended to. Those slots are dropped, which the audit then counts.
    const Tensor ahead =
        choices.selection > index_tensor(positions_of(packed.inputs.layout.runs()), device).unsqueeze(1);
    choices.selection.masked_fill_(ahead, -1);
  }
  return choices;
}

void ChoiceReplayer::after(int64_t layer, const LabelledMicroBatch& /*packed*/, const Choices& choices) {
  (*regrets_)[layer] = std::max((*regrets_)[layer], choices.regret);
}

Tensor StepObserver::logprobs(const Batch& batch, const LogprobsOptions& options) {
  Tensor result;
  observe(batch, options.observer, [&](ChoiceObserver* observer) {
    LogprobsOptions observed = options;
    observed.observer = observer;
    result = engine().logprobs(batch, observed);
  });
  return result;
}

BatchMetrics StepObserver::backward(const Batch& batch, const Objective& objective, const BackwardOptions& options) {
  std::unique_ptr<BatchMetrics> result;
  observe(batch, options.observer, [&](ChoiceObserver* observer) {
    BackwardOptions observed = options;
    observed.observer = observer;
    result = std::make_unique<BatchMetrics>(engine().backward(batch, objective, observed));
  });
  return *result;
}

void StepRecorder::observe(const Batch& batch, ChoiceObserver* imposer, const Pass& pass) {
  const Model& model = engine().model();
  ChoiceRecorder recorder(model.layers() + model.mtp_steps(), batch.tokens(), imposer);
  pass(&recorder);
  passes_.push_back(recorder.finish(model.mesh().all));
}

// What an imposer chose has been recorded.
void StepReplayer::observe(const Batch& /*batch*/, ChoiceObserver* /*imposer*/, const Pass& pass) {
  ChoiceReplayer replayer(passes_.front(), regrets_);
  passes_ = passes_.subspan(1);
  pass(&replayer);
}

}  // namespace gloam
