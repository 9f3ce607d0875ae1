// How far a run has come in its data, in terms that outlast a change of the batch, the length or the mixture.
#pragma once

#include <map>

#include "data/dataset.h"

namespace gloam {

struct FilePlace {
  struct Seen {
    Range span;  // see Dataset::spans_of
    int64_t times;
  };

  std::vector<Seen> seen{};  // ascending
  int64_t tokens = 0;        // that steps have taken from it
  uint64_t name = 0;         // these two as in Dataset::Shard
  uint64_t split = 0;
};

struct DataPlace {
  int64_t step = 0;
  int64_t tokens = 0;                     // of all steps
  int64_t longest = 0;                    // of all samples that any phase had
  std::map<uint64_t, FilePlace> files{};  // by their fingerprints, those of earlier phases too

  // A run whose order has this fingerprint goes on in it. Any other begins a new one, with what has not been seen.
  // Checkpoints that predate it have only the number of draws, and a 0 here vouches that the order is the same.
  uint64_t order = 0;
  int64_t draws = 0;              // from that order, skipped ones too
  std::vector<double> credits{};  // if it is a blend: see data/blend.h

  // How often each example has been drawn. Within a source these differ by at most one, so that a file which joins it
  // late need not catch up.
  std::vector<int32_t> counts_in(const Dataset& dataset) const;
  // `tokens_by_shard` are those of all phases.
  void record(const Dataset& dataset, std::span<const int32_t> counts, std::span<const int64_t> tokens_by_shard);

  // Tells the user of files that have changed since, and refuses one whose new name would move its held-out rows.
  void compare_with(const Dataset& dataset) const;
};

}  // namespace gloam
