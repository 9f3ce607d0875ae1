// All of ops/indexer_loss.h that lies between its matmuls, for consecutive queries of one sample.
#pragma once

#include "kernels/cuda/problem.h"

namespace gloam::kernels::cuda {

// The columns of the matmuls are the sample's tokens and pools, or if `gathered`, those in each query's slots.
struct IndexerLoss {
  static constexpr std::string_view kName = "the indexer's loss";
  static constexpr int kMostHeads = 128;

  int32_t queries = 0;
  int32_t first_position = 0;
  int32_t teacher_heads = 0;
  int32_t student_heads = 0;
  int32_t pool_size = 1;
  int32_t slots = 0;
  RowsOf<const int32_t> selection{};  // [queries, slots]; with no data, all that a query sees
  bool gathered = false;
  float scale = 1;                    // of the teacher's logits
  HeadsOf<const float> logits{};      // [queries, teacher heads, tokens]
  HeadsOf<const float> dots{};        // [queries, student heads, pools]
  RowsOf<const float> weights{};      // [queries, student heads]
  HeadsOf<float> scratch{};           // [queries, 2, pools that a query attends to]
  float* losses = nullptr;            // [queries]
  HeadsOf<BFloat16> dot_gradients{};  // the columns of other pools are not touched
  RowsOf<float> weight_gradients{};
};

}  // namespace gloam::kernels::cuda
