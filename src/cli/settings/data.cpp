// How rows become samples.
#include "cli/settings.h"

namespace gloam::cli {
namespace {

using enum Kind;

// clang-format off
constexpr auto kData = std::to_array<Option>({
    {"max-length", kInteger, "N", "4096", kReadingData, "the most tokens in a sample", 1},
    {"overlong", kChoice, "truncate|drop|error", "truncate", kReadingData, "what happens to longer samples, which are counted aloud"},
    {"earlier-reasoning", kChoice, "template|keep|mask|split", "template", kReadingData, "what to do with turns whose reasoning the chat template drops"},
});
// clang-format on

}  // namespace

constinit const Section kDataSection{"Data", true, kData};

DataSettings data_settings(const Options& options) {
  const auto files = options.get<std::vector<std::string>>("dataset");
  return {{files.begin(), files.end()},
          options.get<int64_t>("max-length"),
          options.choose<Overlong>(
              "overlong", {{"truncate", Overlong::kTruncate}, {"drop", Overlong::kDrop}, {"error", Overlong::kError}}),
          options.get<std::string>("earlier-reasoning")};
}

}  // namespace gloam::cli
