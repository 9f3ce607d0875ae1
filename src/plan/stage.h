// The estimate for one pipeline stage. stage.cpp finds a rank's share of the tokens and the parameters, and from those
// stage_memory.cpp finds its memory, and stage_time.cpp its traffic and its time.
#pragma once

#include "plan/estimate.h"

namespace gloam {

// The first rank of the stage, which is the fullest where shares are uneven.
class Estimator::Stage {
 public:
  Stage(const Estimator& estimator, const Layout& layout, int64_t stage, std::optional<int64_t> full_micro_batch);

  Estimate estimate() const;

 private:
  static constexpr double kFloatBytes = sizeof(float);

  // One rank's part of some parameters, in bytes.
  struct Share {
    double streamed = 0;
    double frozen = 0;  // the streamed ones included
    double trained = 0;
    double state = 0;
    double slice_gradients = 0;  // before they are reduced
    double shard_gradients = 0;
    double gathered = 0;  // under --zero 3, while their unit runs
    double in_transit = 0;
    double sent_once = 0;
    double sent_each_micro_batch = 0;
  };

  static double real(int64_t value) { return static_cast<double>(value); }
  // The largest of even shares of so many things.
  static double largest_share(int64_t things, int64_t ranks) { return real(ceil_div(things, ranks)) / real(things); }
  // The part of a tensor that a rank sends for it to be gathered or scattered.
  static double others(int64_t ranks) { return real(ranks - 1) / real(ranks); }

  bool recomputes() const { return layout_.execution.recompute != Recompute::kNone; }
  bool is_layer(int64_t unit) const { return 0 < unit && unit < model_.head_unit(); }
  double hidden_bytes() const { return shape_.bytes_of(estimator_.hidden_size_); }
  double stream_bytes() const { return hidden_bytes() * real(model_.decoder().embedding.streams()); }
  const Footprint& footprint(int64_t unit) const { return footprints_[unit - units_.begin]; }
  Footprint::Memo memo(int64_t unit, const Footprint& layer) const {
    return is_layer(unit) && layout_.execution.recompute == Recompute::kPartial ? layer.memo : Footprint::Memo();
  }

  Footprint footprint_of(int64_t unit, int64_t length) const;
  double sum_of(double Share::* part) const;
  void add(Share& sum, const Holding& holding, double part, int64_t replicas, bool tied = false) const;
  Share share_of(int64_t unit) const;

  double graph_bytes(const Footprint& layer) const;
  double input_bytes(const Footprint& layer) const;
  double kept_bytes(int64_t unit) const;
  double temporary_bytes(int64_t unit) const;
  double scratch_bytes(int64_t unit) const;
  double factor_bytes() const;
  double gathered_ahead(int64_t unit) const;
  double frozen_bytes() const;
  RankMemory while_sampling(RankMemory weights) const;
  RankMemory fullest_moment() const;
  double gpu_program_bytes() const;
  double program_bytes() const;
  double offloaded_inputs() const;
  double pinned_overhead() const;
  HostMemory host_memory() const;

  Traffic traffic() const;
  double computing_seconds(int64_t unit) const;
  double seconds(const Traffic& sent) const;

  const Estimator& estimator_;
  const Model& model_;
  const Layout& layout_;
  const MeshSettings& mesh_;
  Offload offload_;
  Range units_;
  MicroBatchShape shape_;
  double split_;     // this rank's part of what tensor parallel cuts
  double resident_;  // and of the rows between blocks
  double micro_batches_;
  double micro_batch_tokens_;
  double rows_;                // of a micro-batch, on this context-parallel rank
  double step_rows_;           // of a step with the longest sample
  double usual_rows_;          // of a mean step
  double in_flight_;           // micro-batches
  std::vector<Share> shares_;  // of the units, as are the footprints
  std::vector<Footprint> footprints_;
};

}  // namespace gloam
