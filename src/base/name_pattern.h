// Patterns by which users pick tensors.
#pragma once

#include <string>
#include <vector>

namespace gloam {

// Matches a dotted name that has these parts in a row, anywhere in it. A part may have the shell's wildcards, or be a
// range of numbers: "layers.0-3", "mlp.gate", "*norm".
class NamePattern {
 public:
  explicit NamePattern(std::string text);

  const std::string& text() const { return text_; }
  bool matches(const std::string& name) const;

 private:
  std::string text_;
  std::vector<std::string> parts_;
};

}  // namespace gloam
