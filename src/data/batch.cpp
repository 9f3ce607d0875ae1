#include "data/batch.h"

#include "base/error.h"

namespace gloam {
namespace {

bool is_label(int32_t label) { return label != kNoLabel; }

}  // namespace

Sample Sample::part(int64_t start, int64_t count) const {
  Sample piece{ids.subspan(start, count), labels.subspan(start, count), columns, widened};
  for (Column& column : piece.columns) column.values = column.values.narrow(0, start, count);
  return piece;
}

int64_t Sample::labelled() const { return std::ranges::count_if(labels.subspan(1), is_label); }

int64_t Sample::first_labelled() const { return std::ranges::find_if(labels.subspan(1), is_label) - labels.begin(); }

Tensor Sample::column(std::string_view name) const {
  const auto found = std::ranges::find(columns, name, &Column::name);
  if (found == columns.end()) return {};
  require(found->values.size(0) == size(), "a sample has ", counted(size(), "token"), ", but its column ", name,
          " has ", found->values.size(0), ".");
  return found->values;
}

Batch::Batch(std::vector<Sample> samples) : samples_(std::move(samples)) {
  for (const Sample& sample : samples_) {
    require(sample.size() > 0 && sample.labels.size() == sample.ids.size(), "sample ", lengths_.size() + 1,
            " of the batch has ", counted(sample.size(), "token"), " and ", counted(std::ssize(sample.labels), "label"),
            ". It needs at least one token, and a label for each.");
    lengths_.push_back(sample.size());
    starts_.push_back(starts_.back() + sample.size());
    labelled_ += sample.labelled();
  }
}

void Batch::require_within(int64_t vocabulary) const {
  for (size_t index = 0; index < samples_.size(); ++index) {
    const auto check = [&](int32_t id) {
      require(0 <= id && id < vocabulary, "sample ", index + 1, " of the batch has the id ", id,
              ", but the model's vocab_size is ", vocabulary, ".");
    };
    std::ranges::for_each(samples_[index].ids, check);
    for (const int32_t label : samples_[index].labels) {
      if (label != kNoLabel) check(label);
    }
  }
}

int64_t Batch::labelled_ahead(int64_t ahead) const {
  int64_t count = labelled_;
  for (const Sample& sample : samples_) count -= sample.first(std::min(ahead, sample.size())).labelled();
  return count;
}

Tensor Batch::column(std::string_view name) const {
  Tensors parts;
  for (const Sample& sample : samples_) {
    if (Tensor values = sample.column(name); values.defined()) parts.push_back(std::move(values));
  }
  require(parts.empty() || parts.size() == samples_.size(), "only ", parts.size(), " of the batch's ", samples_.size(),
          " samples have the column ", name, ". Give it to all of them or to none.");
  return parts.empty() ? Tensor() : at::cat(parts);
}

Tensor Batch::weights_ahead(int64_t ahead) const {
  Tensor weights;
  for (int64_t index = 0; index < std::ssize(samples_); ++index) {
    const Tensor own = samples_[index].column(kWeightsColumn);
    if (!own.defined()) continue;
    if (!weights.defined()) weights = at::ones({tokens()});
    rows_of(weights, tokens_of(index)).copy_(own);
  }
  return weights.defined() ? weights.roll(-ahead) : weights;
}

}  // namespace gloam
