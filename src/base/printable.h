#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace gloam {

// Text that a terminal shows, and does not obey. Control characters but for newline and tab, and those that reorder
// or break a line, are spelled as JSON spells them, so a line of JSON keeps its value. Bytes that are not UTF-8 become
// replacement characters.
std::string printable(std::string_view text);

// Without the byte order mark that some editors write. Nothing, if the bytes are not UTF-8.
std::optional<std::string> utf8_text(std::string bytes);

}  // namespace gloam
