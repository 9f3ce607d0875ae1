// Small string helpers for messages.
#pragma once

#include <cstdint>
#include <span>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

namespace gloam {

template <typename... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <typename Items>
std::string join(const Items& items, std::string_view separator = ", ") {
  std::ostringstream text;
  std::string_view gap;
  for (const auto& item : items) {
    text << gap << item;
    gap = separator;
  }
  return text.str();
}

std::vector<std::string> split(std::string_view text, char separator);

// The first few names, and how many more there are.
std::string list_some(std::span<const std::string> names);

// " Did you mean X?" for the candidate nearest to `word`, or nothing unless that contains it or is a typo away.
std::string suggestion(std::string_view word, std::span<const std::string> candidates);

std::string fixed(double value, int decimals);
std::string grouped_digits(int64_t value);                  // 1,234,567
std::string counted(int64_t count, std::string_view noun);  // 1 sample, 2 samples
std::string human_bytes(double bytes);                      // 1.5 GiB
std::string human_duration(double seconds);                 // 1:02:03

}  // namespace gloam
