// From the text of an option to its value.
#pragma once

#include <optional>

#include "base/json.h"
#include "cli/option_table.h"

namespace gloam::cli {

// true, false, yes, no, on or off, in any letter case.
std::optional<bool> parse_truth(std::string text);

// A wrong value is a UsageError that starts with `where`.
Json parse_value(const Option& option, const std::string& text, const std::string& where);

// A truth value, a number or null if the text spells one, and otherwise the text.
Json parse_scalar(const std::string& text);

std::string lower_case(std::string text);

}  // namespace gloam::cli
