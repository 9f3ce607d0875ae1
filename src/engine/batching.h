// Continuous batching: which answers each replica of the model works on, step by step.
//
// A replica is the ranks that share a micro-batch, so in generation data and context parallel both make replicas. Every
// rank follows all of them, and so knows how many micro-batches a step has without being told.
#pragma once

#include <deque>
#include <functional>
#include <vector>

#include "base/range.h"

namespace gloam {

class Batching {
 public:
  // Answers are numbered through all prompts.
  struct Replica {
    int64_t places;
    std::vector<int64_t> running{};  // these decode a token in this step
    std::vector<Range> prefills{};   // each is answers to one prompt, which all draw their first token in this step
    std::deque<int64_t> waiting{};   // these have that token, and wait for a place
  };

  Batching(int64_t prompts, int64_t answers_per_prompt, int64_t batch_size, int64_t replicas);

  // Gives the places of finished answers to the next. Returns false once all have finished.
  bool next_step(const std::function<bool(int64_t answer)>& has_finished);

  const std::vector<Replica>& replicas() const { return replicas_; }

 private:
  void admit();

  std::vector<Replica> replicas_;
  int64_t answers_per_prompt_;
  int64_t most_per_prefill_;
  Range unstarted_;
};

}  // namespace gloam
