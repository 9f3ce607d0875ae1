// Which examples each step of a run takes, and where the run ends.
#pragma once

#include "data/blend.h"
#include "data/place.h"

namespace gloam {

// All counts of tokens here are from the first step of a run's first phase.
struct OrderSettings {
  // Between two of these a value moves evenly, and outside them it stays.
  struct Point {
    int64_t tokens;
    std::vector<double> values;
  };

  int64_t batch_size;
  std::vector<Point> batch_tokens{};   // one value each. If there are any, they win over `batch_size`.
  std::vector<Point> token_weights{};  // a value for each source
  std::optional<int64_t> max_steps{};  // the run ends at the first of these two, or without them after `epochs`
  std::optional<int64_t> max_tokens{};
  double epochs = 1;
  std::optional<uint64_t> seed{};  // nothing not to shuffle

  // Of the largest step, if all examples are of one length.
  int64_t examples_in_step(int64_t tokens_of_example) const;
};

class Feed {
 public:
  Feed(const OrderSettings& settings, const Dataset& dataset, const DataPlace& start = {});

  // The number of the run's last step, which may lie before the start. It may take the rest of the run in a copy.
  int64_t last_step() const;

  // The examples of the next step. A batch may span two epochs, and the run's last may be short.
  std::vector<int64_t> next();
  // Passes over them. Neither the step nor the tokens move.
  void skip();

  int64_t step() const { return place_.step; }
  int64_t tokens() const { return place_.tokens; }
  double epochs() const { return static_cast<double>(place_.draws) / epoch_size(); }
  // That all steps so far have taken from each source of the dataset.
  std::vector<int64_t> tokens_by_source() const;
  DataPlace place() const;

  bool is_in_new_order() const { return is_in_new_order_; }  // and not in that of its start

  // How many examples an epoch draws from each part of the dataset. Empty if the order is a blend.
  std::vector<int64_t> quotas() const { return epochs_ ? epochs_->quotas() : std::vector<int64_t>(); }

 private:
  double epoch_size() const { return static_cast<double>(epochs_ ? epochs_->epoch_size() : dataset_->examples()); }
  uint64_t order_fingerprint() const;
  void replay_epochs(bool counts_tokens);
  std::vector<double> shares() const;
  std::optional<int64_t> draws_left() const;
  bool has_ended() const;
  void require_sane_length() const;
  std::vector<int64_t> draw_batch();
  void count_tokens(int64_t example);

  const OrderSettings* settings_;
  const Dataset* dataset_;
  DataPlace place_;  // whose `files` and `credits` are those of the start
  bool is_in_new_order_ = false;
  // One of these two. A run is in epochs until its data changes, unless its weights are in tokens.
  std::optional<SampleOrder> epochs_;
  std::optional<Blend> blend_;
  std::vector<int32_t> counts_;  // how often each example has been drawn
  std::vector<int64_t> tokens_by_shard_;
};

}  // namespace gloam
