// Random models on random layouts, with all ranks declared in one process.
#include <gtest/gtest.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "draws.h"
#include "weights/adapters.h"

namespace gloam::test {
namespace {

// It knows its rank and its size, and cannot communicate.
class Seat : public c10d::Backend {
 public:
  Seat(int64_t rank, int64_t size) : Backend(static_cast<int>(rank), static_cast<int>(size)) {}
};

Group seat(int64_t rank, int64_t size) { return Group(std::make_shared<Seat>(rank, size)); }

// The groups that placements use, as parallel/mesh.h defines them.
void arrange(Mesh& mesh, const MeshSettings& settings, int64_t ranks, int64_t rank) {
  const int64_t per_stage = ranks / settings.pipeline;
  const int64_t stage = rank / per_stage;
  const int64_t within = rank % per_stage;
  const int64_t copies = per_stage / settings.tensor;
  mesh.settings = settings;
  mesh.pipeline = seat(stage, settings.pipeline);
  mesh.tensor = seat(within % settings.tensor, settings.tensor);
  mesh.expert = seat(within % settings.expert, settings.expert);
  mesh.stage = seat(within, per_stage);
  mesh.slice_replicas = seat(within / settings.tensor, copies);
  mesh.expert_replicas = seat(within / settings.expert, per_stage / settings.expert);
  mesh.tied_replicas =
      seat(within / settings.tensor + (stage > 0 ? copies : 0), copies * (settings.pipeline > 1 ? 2 : 1));
}

// Few of its sizes divide by anything.
Config draw_config(Draws& draws) {
  const int64_t heads = draws.between(3, 5);
  return {{{"model_type", "glm_moe_dsa"},
           {"tie_word_embeddings", draws.between(0, 1) == 1},
           {"vocab_size", draws.between(3, 20)},
           {"hidden_size", draws.between(1, 9)},
           {"intermediate_size", draws.between(3, 11)},
           {"rms_norm_eps", 1e-5},
           {"num_hidden_layers", draws.between(3, 5)},
           {"first_k_dense_replace", 1},
           {"num_attention_heads", heads},
           {"num_key_value_heads", heads},
           {"q_lora_rank", draws.between(1, 5)},
           {"kv_lora_rank", draws.between(1, 5)},
           {"qk_nope_head_dim", draws.between(1, 5)},
           {"qk_rope_head_dim", 2},
           {"v_head_dim", draws.between(1, 5)},
           {"index_topk", 4},
           {"index_n_heads", 2},
           {"index_head_dim", 4},
           {"moe_intermediate_size", draws.between(3, 7)},
           {"n_routed_experts", draws.between(3, 5)},
           {"n_shared_experts", 1},
           {"num_experts_per_tok", 1},
           {"n_group", 1},
           {"topk_group", 1},
           {"routed_scaling_factor", 1}},
          "the drawn config"};
}

// For each element of a tensor.
struct Census {
  Tensor owners;
  Tensor holders;
  Tensor claimed_replicas;  // the size of each holder's group, summed
};

void count(Census& census, const Parameter& parameter) {
  if (!census.owners.defined()) {
    census = {at::zeros(parameter.shape), at::zeros(parameter.shape), at::zeros(parameter.shape)};
  }
  const Placement& placement = parameter.placement;
  if (!placement.held) return;
  if (placement.owns_shard()) placement.shard().cut(census.owners).values.add_(1);
  placement.slice.cut(census.holders).values.add_(1);
  placement.slice.cut(census.claimed_replicas).values.add_(placement.replicas->size());
}

TEST(Placement, GivesEachElementOneOwnerAndReplicasThatAreAllItsHolders) {
  for (uint64_t seed = 0; seed < 40; ++seed) {
    SCOPED_TRACE(seed);
    Draws draws(seed);
    const Config config = draw_config(draws);
    MeshSettings settings{.tensor = draws.between(1, 3), .pipeline = draws.between(1, 3)};
    settings.zero = draws.one_of(std::array{0, 1, 3});
    const int64_t per_stage = settings.tensor * draws.between(1, 3);
    settings.expert = std::gcd(per_stage, draws.between(1, 3));
    const int64_t ranks = per_stage * settings.pipeline;
    const int64_t adapter_rank = draws.between(1, 4);

    std::map<std::string, Census> tensors;
    for (int64_t rank = 0; rank < ranks; ++rank) {
      Mesh mesh;
      arrange(mesh, settings, ranks, rank);
      Model model(config, {}, mesh);
      declare_adapter(model, LoraConfig::create({adapter_rank, 1},
                                                resolve_targets(model, {"all-linear", "experts", "lm_head"}), ""));
      for (const Parameter& parameter : model.registry().parameters) count(tensors[parameter.name], parameter);
    }
    for (const auto& [name, census] : tensors) {
      ASSERT_TRUE(census.owners.eq(1).all().item<bool>()) << name << '\n' << census.owners;
      ASSERT_TRUE(census.claimed_replicas.equal(census.holders.square())) << name << '\n' << census.holders;
    }
  }
}

}  // namespace
}  // namespace gloam::test
