// Every option, declared once. Parsing, checking, recipes and help all read this table.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

namespace gloam::cli {

// A set of commands.
enum Commands : uint8_t {
  kTrain = 1U << 0U,
  kEval = 1U << 1U,
  kGenerate = 1U << 2U,
  kPreview = 1U << 3U,
  kInit = 1U << 4U,
  kExport = 1U << 5U,
  kVerify = 1U << 6U,
};

enum class Kind : uint8_t {
  kFlag,  // --name, --no-name, or --name true|false
  kText,
  kChoice,  // one of the words that `placeholder` lists
  kInteger,
  kNumber,
  kBytes,     // 5GB, 200KB, 2GiB
  kList,      // a,b,c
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

std::span<const Section> option_sections();

}  // namespace gloam::cli
