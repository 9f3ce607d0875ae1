// How far a run has come in its data, in terms that outlast a change of the batch, the length or the mixture.
#pragma once

#include <map>

#include "base/range.h"

namespace gloam {

struct SourcePlace {
  int64_t rounds = 0;         // through all of it
  std::vector<Range> seen{};  // in the round after those: see Dataset::spans_of
  int64_t tokens = 0;         // that steps have taken from it
};

struct DataPlace {
  int64_t step = 0;
  int64_t tokens = 0;                         // of all steps
  int64_t longest = 0;                        // of all samples that any phase had
  std::map<uint64_t, SourcePlace> sources{};  // by their fingerprints, those of earlier phases too

  // A run whose order has this fingerprint goes on in it. Any other begins a new one, with what has not been seen.
  // Checkpoints that predate it have only the number of draws, and a 0 here vouches that the order is the same.
  uint64_t order = 0;
  int64_t draws = 0;              // from that order, skipped ones too
  std::vector<double> credits{};  // if it is a blend: see data/blend.h
};

}  // namespace gloam
