// Adding indexers to a model, and choosing which of them to keep.
#include "cli/settings.h"

namespace gloam::cli {
namespace {

using enum Kind;

// clang-format off
constexpr auto kIndexers = std::to_array<Option>({
    {"keep", kInteger, "N", "", kIndexSearch, "drop indexers until so many are left", 1},
    {"search-samples", kInteger, "N", "256", kIndexSearch, "score each pattern on N samples, drawn at random from all of the data", 1},
    {"model-type", kChoice, "glm_moe_dsa", "", kExport, "give a model with dense latent attention fresh indexers, to be trained with --tuner indexer"},
    {"index-topk", kInteger, "N", "", kExport, "the tokens that they select for a query (default: 2048)", 1, 1 << 24},
    {"index-n-heads", kInteger, "N", "", kExport, "their heads (default: 32)", 1, 4096},
    {"index-head-dim", kInteger, "N", "", kExport, "the width of those (default: 128)", 1, 4096},
});
// clang-format on

}  // namespace

constinit const Section kIndexersSection{"Indexers", false, kIndexers};

std::optional<NewIndexers> new_indexers(const Options& options) {
  if (options.given("model-type")) {
    return NewIndexers{options.find<int64_t>("index-topk"), options.find<int64_t>("index-n-heads"),
                       options.find<int64_t>("index-head-dim"), options.get<uint64_t>("seed")};
  }
  for (const char* name : {"index-topk", "index-n-heads", "index-head-dim"}) {
    require<UsageError>(!options.given(name), "--", name,
                        " shapes new indexers, and so needs --model-type glm_moe_dsa.");
  }
  return std::nullopt;
}

}  // namespace gloam::cli
