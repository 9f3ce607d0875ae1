// Every option is declared once, in cli/settings/ beside the code that reads it. Parsing, checking, recipes and help
// all go by these tables.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string_view>

namespace gloam::cli {

// A set of commands.
enum Commands : uint16_t {
  kTrain = 1U << 0U,
  kEval = 1U << 1U,
  kGenerate = 1U << 2U,
  kPreview = 1U << 3U,
  kInit = 1U << 4U,
  kExport = 1U << 5U,
  kVerify = 1U << 6U,
  kInspect = 1U << 7U,
  kPlan = 1U << 8U,
  kIndexSearch = 1U << 9U,
  kPrepare = 1U << 10U,
  kChat = 1U << 11U,
  kEngine = 1U << 12U,
  kTranslate = 1U << 13U,
};

inline constexpr unsigned kTraining = kTrain | kVerify | kPlan;
inline constexpr unsigned kJobs = kTraining | kEval | kIndexSearch;
inline constexpr unsigned kUpdating = kTraining | kEngine;
inline constexpr unsigned kAnswering = kGenerate | kChat;
inline constexpr unsigned kComputing = kJobs | kAnswering | kEngine;
inline constexpr unsigned kReadingData = kJobs | kPreview | kPrepare;
inline constexpr unsigned kConverting = kInit | kExport;
inline constexpr unsigned kAll = kComputing | kReadingData | kConverting | kInspect;

enum class Kind : uint8_t {
  kFlag,  // --name, --no-name, or --name true|false
  kText,
  kChoice,  // one of the words that `placeholder` lists
  kInteger,
  kNumber,
  kBytes,     // 5GB, 200KB, 2GiB
  kDuration,  // 45s, 30m, 1.5h, 1:30:00; in seconds
  kList,      // a,b,c
  kPairs,     // a=1,b=x, or a JSON object; in a recipe also a mapping
  kRepeated,  // each use adds a value
};

inline constexpr double kLargestValue = 1e9;

struct Option {
  std::string_view name;
  Kind kind;
  std::string_view placeholder;
  std::string_view fallback;  // empty for none
  unsigned commands;
  std::string_view help;
  double least = 0;
  double most = kLargestValue;
};

struct Section {
  std::string_view title;
  bool defines_result;  // a resumed run must repeat these
  std::span<const Option> options;
};

extern const Section kInputsSection, kModelSection, kDataSection, kTuningSection, kRecipeSection, kBatchesSection,
    kLengthSection, kPhasesSection, kLongRunsSection, kGenerationSection, kIndexersSection, kOutputSection,
    kExecutionSection, kRanksSection, kHardwareSection, kServerSection, kObjectiveSection, kRolloutsSection;

// In the order of the help.
inline auto option_sections() {
  return std::array{kInputsSection,   kModelSection,      kDataSection,     kTuningSection, kObjectiveSection,
                    kRolloutsSection, kRecipeSection,     kBatchesSection,  kLengthSection, kPhasesSection,
                    kLongRunsSection, kGenerationSection, kIndexersSection, kOutputSection, kExecutionSection,
                    kRanksSection,    kHardwareSection,   kServerSection};
}

}  // namespace gloam::cli
