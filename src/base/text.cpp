#include "base/text.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <iomanip>
#include <numeric>

namespace gloam {
namespace {

size_t edit_distance(std::string_view from, std::string_view to) {
  std::vector<size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    size_t diagonal = row[0]++;
    for (size_t column = 1; column < row.size(); ++column) {
      const size_t replaced = diagonal + (letter == to[column - 1] ? 0 : 1);
      diagonal = row[column];
      row[column] = std::min({replaced, row[column] + 1, row[column - 1] + 1});
    }
  }
  return row.back();
}

}  // namespace

std::vector<std::string> split(std::string_view text, char separator) {
  std::vector<std::string> parts(1);
  for (const char letter : text) {
    if (letter == separator) {
      parts.emplace_back();
    } else {
      parts.back() += letter;
    }
  }
  return parts;
}

std::string list_some(std::span<const std::string> names) {
  constexpr size_t kShown = 5;
  if (names.size() <= kShown) return join(names);
  return concat(join(names.first(kShown)), " and ", names.size() - kShown, " more");
}

std::string suggestion(std::string_view word, std::span<const std::string> candidates) {
  if (candidates.empty()) return "";
  // A candidate that contains the word comes first: "rank" is nearer to "lora-rank" than to "zero".
  const auto distance = [&](const std::string& candidate) {
    return std::pair(candidate.find(word) == std::string::npos, edit_distance(word, candidate));
  };
  const std::string& nearest = *std::ranges::min_element(candidates, {}, distance);
  const auto [lacks_word, edits] = distance(nearest);
  const size_t letters = word.size() - std::min(word.find_first_not_of('-'), word.size());
  const bool is_near = letters > 3 ? !lacks_word || edits <= (letters > 4 ? 2U : 1U) : edits <= 1;
  return is_near ? concat(" Did you mean ", nearest, "?") : "";
}

std::string fixed(double value, int decimals) { return concat(std::fixed, std::setprecision(decimals), value); }

std::string grouped_digits(int64_t value) {
  std::string digits = std::to_string(value);
  for (int64_t at = std::ssize(digits) - 3; at > (value < 0 ? 1 : 0); at -= 3) digits.insert(at, 1, ',');
  return digits;
}

std::string counted(int64_t count, std::string_view noun) {
  return concat(grouped_digits(count), " ", noun, count == 1 ? "" : "s");
}

std::string human_bytes(double bytes) {
  constexpr std::array kUnits = {"B", "KiB", "MiB", "GiB", "TiB"};
  size_t unit = 0;
  for (; bytes >= 1024 && unit + 1 < kUnits.size(); ++unit) bytes /= 1024;
  return concat(fixed(bytes, unit == 0 ? 0 : 1), " ", kUnits.at(unit));
}

std::string human_duration(double seconds) {
  const int64_t whole = std::llround(seconds);
  const auto padded = [](int64_t value) { return concat(std::setfill('0'), std::setw(2), value); };
  if (whole < 3600) return concat(whole / 60, ":", padded(whole % 60));
  return concat(whole / 3600, ":", padded(whole / 60 % 60), ":", padded(whole % 60));
}

}  // namespace gloam
