#include "cli/help.h"

namespace gloam::cli {
namespace {

constexpr size_t kPageWidth = 110;

// `left`, and from column `indent` the words of `right`, wrapped.
std::string two_columns(const std::string& left, size_t indent, const std::string& right) {
  std::string text;
  std::string line = "  " + left;
  for (const std::string& word : split(right, ' ')) {
    const bool first = text.empty() && line.size() == left.size() + 2;
    if (first ? line.size() + 1 >= indent : line.size() + 1 + word.size() > kPageWidth) {
      text += std::exchange(line, "") + "\n";
    }
    line.resize(std::max(line.size() + 1, indent), ' ');
    line += word;
  }
  return text + line + "\n";
}

std::string describe(const Option& option) {
  const bool is_flag = option.kind == Kind::kFlag;
  const bool off_by_default = is_flag && option.fallback == "false";
  const std::string usage = is_flag ? concat(off_by_default ? "--" : "--[no-]", option.name)
                                    : concat("--", option.name, " ", option.placeholder);
  const std::string fallback =
      option.fallback.empty() || off_by_default ? "" : concat(" (default: ", option.fallback, ")");
  return two_columns(usage, 30, concat(option.help, fallback));
}

}  // namespace

std::string overview() {
  std::string text =
      "gloam trains and fine-tunes the GLM-5 model family.\n\nUsage: gloam COMMAND [OPTIONS]\n\nCommands:\n";
  for (const Command& command : kCommands) {
    text += two_columns(std::string(command.name), 13, std::string(command.summary));
  }
  return text + "\n`gloam COMMAND --help` lists a command's options, and `gloam --version` prints the version.\n";
}

std::string help_for(const Command& command) {
  std::string text =
      concat(command.summary, ".\n\nUsage: gloam ", command.name, " ", command.arguments, " [OPTIONS]\n");
  if (command.id != kTranslate) text += "\nA YAML recipe holds the same keys as the flags, and flags win.\n";
  for (const Section& section : option_sections()) {
    std::string lines;
    for (const Option& option : section.options) {
      if ((option.commands & command.id) != 0) lines += describe(option);
    }
    if (!lines.empty()) text += concat("\n", section.title, ":\n", lines);
  }
  return text;
}

}  // namespace gloam::cli
