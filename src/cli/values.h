// From the text of an option to its value.
#pragma once

#include <optional>

#include "base/json.h"
#include "cli/option_table.h"

namespace gloam::cli {

// true, false, yes, no, on or off, in any letter case.
std::optional<bool> parse_truth(std::string text);

// A ~ at the start of a path is the home folder. A wrong value is a UsageError that starts with `where`.
Json parse_value(const Option& option, const std::string& text, const std::string& where);

// Words such as no, off and None are values to some readers of YAML or Python, and true as texts to a template.
void refuse_ambiguous(const std::string& text, const std::string& where);

// A truth value, a number or null if the text spells one, and otherwise the text.
Json parse_scalar(const std::string& text);

std::string lower_case(std::string text);

}  // namespace gloam::cli
