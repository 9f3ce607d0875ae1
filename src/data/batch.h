// Samples, and the batches that an engine is given.
#pragma once

#include <span>
#include <string>

#include "tensor/tensor.h"

namespace gloam {

inline constexpr int32_t kNoLabel = -100;

// Multiplies each label's term in SFT's loss. A sample without it has ones.
inline constexpr const char* kWeightsColumn = "weights";

// A value for each token of a sample, such as its weight in the loss, or its log-probability under a sampler.
struct Column {
  std::string name;
  Tensor values;  // [tokens, ...], on the host
};

// labels[i] is what the model should predict at position i, from the tokens before it.
struct Sample {
  std::span<const int32_t> ids;
  std::span<const int32_t> labels;
  std::vector<Column> columns{};
  std::shared_ptr<const std::vector<int32_t>>
      widened{};  // what the spans point to, if a file has the ids in another type

  int64_t size() const { return std::ssize(ids); }
  Sample part(int64_t start, int64_t count) const;
  Sample first(int64_t count) const { return part(0, count); }

  // Nothing predicts the first token, so its label does not count.
  int64_t labelled() const;
  int64_t first_labelled() const;  // or the size, if there is none

  // Undefined if it has none of that name.
  Tensor column(std::string_view name) const;
};

// Its rows are the samples' tokens, end to end. Row r predicts the token of row r + 1, within a sample. However packing
// and context parallel cut a batch, each piece knows its rows, and so finds its part of every column.
class Batch {
 public:
  explicit Batch(std::vector<Sample> samples);

  const std::vector<Sample>& samples() const { return samples_; }
  const std::vector<int64_t>& lengths() const { return lengths_; }
  int64_t tokens() const { return starts_.back(); }
  int64_t labelled() const { return labelled_; }
  int64_t labelled_ahead(int64_t ahead) const;  // those with a row so far before them: the MTP block's targets

  // Refuses an id or a label that a vocabulary of this size does not have.
  void require_within(int64_t vocabulary) const;

  // The rows of one sample.
  Range tokens_of(int64_t sample) const { return {starts_[sample], starts_[sample + 1]}; }

  // [tokens, ...]. It is undefined if no sample has the column, and an error if only some do.
  Tensor column(std::string_view name) const;

  // [tokens], float32: by the row that predicts the label so many tokens ahead. Undefined if all are 1.
  Tensor weights_ahead(int64_t ahead) const;

 private:
  std::vector<Sample> samples_;
  std::vector<int64_t> lengths_;
  std::vector<int64_t> starts_{0};
  int64_t labelled_ = 0;
};

}  // namespace gloam
