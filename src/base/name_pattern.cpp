#include "base/name_pattern.h"

#include <fnmatch.h>

#include <algorithm>
#include <charconv>
#include <optional>

#include "base/text.h"

namespace gloam {
namespace {

std::optional<uint64_t> as_number(std::string_view text) {
  uint64_t number = 0;
  const auto [end, status] = std::from_chars(text.begin(), text.end(), number);
  return status == std::errc() && end == text.end() ? std::optional(number) : std::nullopt;
}

bool part_matches(const std::string& part, const std::string& pattern) {
  const size_t dash = pattern.find('-');
  if (const auto number = as_number(part); number && dash != std::string::npos) {
    const auto first = as_number(std::string_view(pattern).substr(0, dash));
    const auto last = as_number(std::string_view(pattern).substr(dash + 1));
    if (first && last) return *first <= *number && *number <= *last;
  }
  return fnmatch(pattern.c_str(), part.c_str(), 0) == 0;
}

}  // namespace

NamePattern::NamePattern(std::string text) : text_(std::move(text)), parts_(split(text_, '.')) {}

bool NamePattern::matches(const std::string& name) const {
  const std::vector<std::string> parts = split(name, '.');
  return !std::ranges::search(parts, parts_, part_matches).empty();
}

}  // namespace gloam
