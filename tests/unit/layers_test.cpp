// What a family may hand in to the shared blocks.
#include "checks.h"
#include "model/layers/grouped_attention.h"
#include "model/layers/moe.h"
#include "model/registry.h"

namespace gloam::test {
namespace {

constexpr int64_t kTokens = 9;
constexpr int64_t kHidden = 16;

class Layers : public testing::Test {
 protected:
  Scope scope() { return {registry_, mesh_, 1, false, 1}; }

  // Gives every tensor that has been declared random values.
  Tensor forward(const Block& block, const Tensor& x) {
    for (Parameter& parameter : registry_.parameters) parameter.assign(at::randn(parameter.shape) / 2);
    const Tensor no_angles = at::empty({kTokens, 0});
    Choices choices;
    return block.forward({x, {}}, {TokenLayout(Shape{kTokens}, mesh_), {}, {no_angles, no_angles}}, choices).hidden;
  }

  Tensor weight(const std::string& module) const {
    return std::ranges::find(registry_.parameters, module + ".weight", &Parameter::name)->working.values;
  }
  Tensor project(const Tensor& x, const std::string& module) const { return x.mm(weight(module).t()); }

 private:
  Mesh mesh_;
  Registry registry_;
};

TEST_F(Layers, GroupedAttentionNormalisesEachHead) {
  constexpr int64_t kWidth = 8;
  const Config config({{"hidden_size", kHidden}, {"num_attention_heads", 4}, {"num_key_value_heads", 2}}, "");
  const AttentionStyle style{kWidth, 0.3, false, false, AttentionStyle::HeadNorms{1e-6}};
  const Tensor x = at::randn({kTokens, kHidden});
  const Tensor found = forward(GroupedAttention(scope(), config, style), x);

  const auto heads = [&](const char* module) { return project(x, module).unflatten(1, {-1, kWidth}).transpose(0, 1); };
  const Tensor queries = at::rms_norm(heads("q_proj"), {kWidth}, weight("q_norm"), 1e-6);
  const Tensor keys = at::rms_norm(heads("k_proj"), {kWidth}, weight("k_norm"), 1e-6);
  const Tensor mixed = at::scaled_dot_product_attention(queries, keys, heads("v_proj"), {}, 0, /*is_causal=*/true, 0.3,
                                                        /*enable_gqa=*/true);
  EXPECT_TRUE(is_close(found, project(mixed.transpose(0, 1).flatten(1), "o_proj"), kFloat32Sums));
}

// Each token takes the expert of its largest channel among the first three, weighted by that value.
class LargestChannelRouter final : public Router {
 public:
  LargestChannelRouter() : Router(3, 1) {}

  Routing route(const Tensor& x, Choices& choices) const override {
    choices.experts = x.narrow(1, 0, experts()).argmax(1, /*keepdim=*/true);
    return {{}, {}, x.gather(1, choices.experts)};
  }
};

TEST_F(Layers, MoeFollowsTheRouterThatItIsGiven) {
  const Tensor x = at::randn({kTokens, kHidden});
  const Tensor found = forward(Moe(scope(), {kHidden, 8}, std::make_unique<LargestChannelRouter>()), x);

  Tensors rows = x.split(1);
  for (Tensor& row : rows) {
    const Tensor offered = row.narrow(1, 0, 3);
    const std::string expert = concat("experts.", offered.argmax().item<int64_t>(), ".");
    const Tensor gated = at::silu(project(row, expert + "gate_proj")) * project(row, expert + "up_proj");
    row = offered.max() * project(gated, expert + "down_proj");
  }
  EXPECT_TRUE(is_close(found, at::cat(rows), kFloat32Sums));
}

}  // namespace
}  // namespace gloam::test
