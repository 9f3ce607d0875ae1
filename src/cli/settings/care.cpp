// How a long run looks after itself. None of these changes what it trains.
#include "cli/settings.h"

namespace gloam::cli {
namespace {

using enum Kind;

// clang-format off
constexpr auto kCare = std::to_array<Option>({
    {"data-processes", kInteger, "N", "", kReadingData, "tokenize with so many processes (default: one a core, up to 16)", 1, 1024},
});
// clang-format on

}  // namespace

constinit const Section kCareSection{"Long runs", false, kCare};

}  // namespace gloam::cli
