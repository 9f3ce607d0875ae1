// What pretraining adds to a step: auxiliary losses, and changes to the weights that no gradient drives.
#include "cli/settings.h"

namespace gloam::cli {
namespace {

using enum Kind;

// clang-format off
constexpr auto kRecipe = std::to_array<Option>({
    {"qk-clip", kNumber, "TAU", "0", kUpdating, "after each step, bring each head whose largest logit passed TAU back to it; 0 turns that off"},
    {"qk-clip-alpha", kNumber, "X", "0.5", kUpdating, "the power of a head's factor that its queries take; its own keys take the rest", 0, 1},
    {"indexer-loss-coef", kNumber, "X", "", kUpdating, "train the indexers to imitate attention, with this weight (default: 0, and 1 for --tuner indexer)"},
    {"mtp-loss-coef", kNumber, "X", "0", kUpdating, "train the multi-token prediction block, with this weight"},
    {"mtp-steps", kInteger, "N", "", kUpdating, "run that block so often, each time for a token further ahead; under --tuner indexer, warm up its indexer too (default: 1 with --mtp-loss-coef)", 0, 16},
    {"balance-loss-coef", kNumber, "X", "0", kUpdating, "the weight of DeepSeek-V3's sequence-wise loss for uneven loads on the experts"},
    {"router-z-loss-coef", kNumber, "X", "0", kUpdating, "the weight of the z-loss on the routers' logits"},
    {"z-loss-coef", kNumber, "X", "0", kUpdating, "the weight of the z-loss on the head's logits"},
    {"router-bias-rate", kNumber, "X", "", kUpdating, "after each step, move the routers' biases this far toward even loads; 0 only logs the loads"},
});
// clang-format on

void require_full(const TuningSettings& tuning, bool asked, const char* option, const char* what) {
  require<UsageError>(!asked || tuning.tuner == Tuner::kFull, option, " changes ", what, ", which ",
                      tuning.tuner == Tuner::kLora ? "an adapter cannot hold" : "this --tuner leaves alone",
                      ". Use --tuner full, or set it to 0.");
}

}  // namespace

constinit const Section kRecipeSection{"Pretraining", true, kRecipe};

void read_recipe_settings(const Options& options, TuningSettings& tuning) {
  const bool indexers_alone = tuning.tuner == Tuner::kIndexer;
  const auto threshold = options.get<double>("qk-clip");
  const std::optional<double> bias_rate = options.find<double>("router-bias-rate");
  const auto mtp_coefficient = options.get<double>("mtp-loss-coef");
  tuning.losses = {.language = !indexers_alone,
                   .indexer_coefficient = options.find<double>("indexer-loss-coef").value_or(indexers_alone ? 1 : 0),
                   .mtp_coefficient = mtp_coefficient,
                   .mtp_steps = options.find<int64_t>("mtp-steps").value_or(mtp_coefficient > 0 ? 1 : 0),
                   .balance_coefficient = options.get<double>("balance-loss-coef"),
                   .router_z_coefficient = options.get<double>("router-z-loss-coef"),
                   .z_coefficient = options.get<double>("z-loss-coef"),
                   .peak_logits = threshold > 0 || options.get<bool>("log-max-logit"),
                   .expert_loads = bias_rate.has_value()};
  tuning.router_bias_rate = bias_rate.value_or(0);
  if (threshold > 0) {
    tuning.qk_clip = {threshold, options.get<double>("qk-clip-alpha")};
  } else {
    options.warn_unused({"qk-clip-alpha"}, "no --qk-clip");
  }

  const bool indexers_train = tuning.losses.indexer_coefficient > 0;
  require<UsageError>(indexers_train || !indexers_alone, "--tuner indexer learns nothing with --indexer-loss-coef 0.");
  require_full(tuning, indexers_train && !indexers_alone, "--indexer-loss-coef", "the indexers");
  require_full(tuning, threshold > 0, "--qk-clip", "the query and key weights");
  require_full(tuning, tuning.losses.mtp_coefficient > 0, "--mtp-loss-coef", "the MTP block");
  require_full(tuning, tuning.router_bias_rate > 0, "--router-bias-rate", "the routers' biases");
  require<UsageError>(mtp_coefficient == 0 || tuning.losses.mtp_steps > 0,
                      "--mtp-loss-coef needs --mtp-steps above 0.");
  require<UsageError>(mtp_coefficient > 0 || tuning.losses.mtp_steps == 0 || indexers_alone,
                      "--mtp-steps would teach the MTP block nothing. Add --mtp-loss-coef, or use --tuner indexer.");
  for (const char* name : {"balance-loss-coef", "router-z-loss-coef", "z-loss-coef"}) {
    require<UsageError>(!indexers_alone || options.get<double>(name) == 0, "--", name,
                        " teaches no indexer. Set it to 0 under --tuner indexer.");
  }
}

}  // namespace gloam::cli
