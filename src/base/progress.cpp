#include "base/progress.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "base/log.h"

namespace gloam {
namespace {

constexpr double kSecondsBetweenLines = 5;
constexpr double kSecondsBetweenRedraws = 0.1;

// A bar of at most `room` columns, with the gap after it.
std::string bar(double fraction, int64_t room) {
  const int64_t width = std::min<int64_t>(room - 2, 30);
  std::string text;
  for (int64_t cell = 0; cell < width; ++cell) {
    text += static_cast<double>(cell + 1) <= fraction * static_cast<double>(width) ? "█" : "░";
  }
  return text.empty() ? text : text + "  ";
}

}  // namespace

Progress::Progress(std::string unit, int64_t total, int64_t done, std::string measure)
    : unit_(std::move(unit)),
      measure_(std::move(measure)),
      total_(total),
      done_at_start_(done),
      shown_at_(std::numeric_limits<double>::lowest()) {}

void Progress::update(int64_t done, int64_t tokens, double measure, std::vector<std::string> details) {
  tokens_ += tokens;
  const double elapsed = clock_.seconds();
  const int columns = log::terminal_columns();
  const bool finished = done == total_;
  if (!finished && elapsed - shown_at_ < (columns > 0 ? kSecondsBetweenRedraws : kSecondsBetweenLines)) return;
  shown_at_ = elapsed;

  const double left = elapsed * static_cast<double>(total_ - done) / static_cast<double>(done - done_at_start_);
  const std::string head = concat(unit_, " ", done, "/", total_, "  ", measure_, " ", fixed(measure, 4), "  ");
  const std::string tail = concat(grouped_digits(std::llround(static_cast<double>(tokens_) / elapsed)), " tokens/s  ",
                                  finished ? human_duration(elapsed) + " in all" : human_duration(left) + " left");
  const auto whole = [&] { return concat(head, join(details, "  "), details.empty() ? "" : "  ", tail); };
  while (columns > 0 && !details.empty() && std::ssize(whole()) >= columns) details.pop_back();
  const std::string text = whole();
  if (columns == 0) return log::info(text);
  const double fraction = static_cast<double>(done) / static_cast<double>(total_);
  const std::string line = bar(fraction, columns - 1 - std::ssize(text)) + text.substr(0, columns - 1);
  finished ? log::info(line) : log::status(line);
}

}  // namespace gloam
