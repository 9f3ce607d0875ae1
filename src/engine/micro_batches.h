// From some samples of a batch to this rank's part of their micro-batch.
#pragma once

#include "data/batch.h"
#include "data/packing.h"
#include "model/model.h"
#include "objectives/loss_terms.h"
#include "plan/execution.h"

namespace gloam {

// What the head is asked for at each position: its label, if it has one, or the next token whatever the labels.
enum class Predict : uint8_t { kLabels, kEveryToken };

// Tokens to predict, and the row that each is read off. Both are [targets], int64.
struct Targets {
  Tensor rows;
  Tensor ids;
};

// The same rows as step k of the MTP block sees them.
struct MtpInputs {
  MicroBatch inputs;  // with the tokens k ahead as its ids
  Targets targets;    // the labels after those
  Tensor real_rows;   // [rows], boolean: all but each sample's last k, which have no such token
  Tensor weights{};   // [targets], if the samples have any
};

struct LabelledMicroBatch {
  MicroBatch inputs;
  Targets targets{};
  Tensor batch_rows{};           // [rows], int64: each row's place in the batch
  std::vector<MtpInputs> mtp{};  // for each step of that block, if it trains or is measured
};

// `terms` is null for a micro-batch that is only scored. With a seed, the adapter has its dropout.
LabelledMicroBatch pack_micro_batch(const Batch& batch, const MicroBatchMembers& members, const Model& model,
                                    const ExecutionSettings& settings, Predict predict, const LossTerms* terms,
                                    std::optional<uint64_t> dropout_seed);

}  // namespace gloam
