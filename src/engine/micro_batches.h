// A step's samples, and this rank's passes over them.
#pragma once

#include "data/packing.h"
#include "data/token_store.h"
#include "model/model.h"

namespace gloam {

// What the head is asked for at each position: its label, if it has one, or the next token whatever the labels.
enum class Predict : uint8_t { kLabels, kEveryToken };

// The same rows as the MTP block sees them.
struct MtpPass {
  Pass pass;            // with the next tokens as its ids
  Targets targets;      // the labels after those
  ops::Runs real_runs;  // without each sample's last position, which has no next token
  Tensor real_rows;     // [rows], boolean: the same as a mask
};

struct PackedPass {
  Pass pass;
  Targets targets;
  Tensor batch_rows;             // [rows], int64: each row's place among the batch's tokens
  std::optional<MtpPass> mtp{};  // if the model has that block in use
};

class Batch {
 public:
  explicit Batch(std::vector<Sample> samples);

  const std::vector<Sample>& samples() const { return samples_; }
  const std::vector<int64_t>& lengths() const { return lengths_; }
  int64_t tokens() const { return starts_.back(); }
  int64_t labelled() const { return labelled_; }
  int64_t labelled_two_ahead() const;  // the MTP block's targets

  // Where a sample lies among the batch's tokens.
  Range tokens_of(int64_t sample) const { return {starts_[sample], starts_[sample + 1]}; }

  PackedPass make_pass(const PassMembers& members, const Model& model, AttentionForm attention, Predict predict) const;

 private:
  std::vector<Sample> samples_;
  std::vector<int64_t> lengths_;
  std::vector<int64_t> starts_{0};
  int64_t labelled_ = 0;
};

}  // namespace gloam
