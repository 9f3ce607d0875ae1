#include "cli/recipe_file.h"

#include <yaml-cpp/depthguard.h>
#include <yaml-cpp/eventhandler.h>

#include <algorithm>
#include <fstream>

#include "base/error.h"
#include "cli/values.h"

namespace gloam::cli {
namespace {

constexpr std::streamsize kLargestRecipe = std::streamsize{1} << 20U;
constexpr const char* kSlips =
    "Look for a Markdown fence, tabs, a no-break space after a colon, or lines that end in a lone CR.";

// The mappings inside a recipe are NAME: VALUE pairs, and only here is it known whether a value was in quotes.
void refuse_ambiguous_pairs(const YAML::Node& recipe, const fs::path& file) {
  for (const auto& option : recipe) {
    if (!option.second.IsMap()) continue;
    for (const auto& pair : option.second) {
      if (pair.second.Tag() != "?") continue;
      refuse_ambiguous(pair.second.Scalar(),
                       concat(file.string(), ":", pair.first.Mark().line + 1, ": ", pair.first.Scalar()));
    }
  }
}

class IgnoreEvents : public YAML::EventHandler {
  using Mark = YAML::Mark;
  using Anchor = YAML::anchor_t;
  using Style = YAML::EmitterStyle::value;

 public:
  // NOLINTBEGIN(readability-named-parameter): none is used
  void OnDocumentStart(const Mark&) override {}
  void OnDocumentEnd() override {}
  void OnNull(const Mark&, Anchor) override {}
  void OnAlias(const Mark&, Anchor) override {}
  void OnScalar(const Mark&, const std::string&, Anchor, const std::string&) override {}
  void OnSequenceStart(const Mark&, const std::string&, Anchor, Style) override {}
  void OnSequenceEnd() override {}
  void OnMapStart(const Mark&, const std::string&, Anchor, Style) override {}
  void OnMapEnd() override {}
  // NOLINTEND(readability-named-parameter)
};

// Not by YAML::LoadAll, which finds no end of empty documents at a stray comma.
bool has_one_document(const std::string& text) {
  std::istringstream stream(text);
  YAML::Parser parser(stream);
  IgnoreEvents ignore;
  return parser.HandleNextDocument(ignore) && !parser.HandleNextDocument(ignore);
}

}  // namespace

// It may be a pipe, whose size is not known.
std::string read_recipe_bytes(const fs::path& file) {
  std::ifstream stream(file, std::ios::binary);
  require_system(stream.is_open(), "cannot open ", file.string());
  std::string bytes(kLargestRecipe + 1, '\0');
  bytes.resize(stream.read(bytes.data(), std::ssize(bytes)).gcount());
  require<UsageError>(std::ssize(bytes) <= kLargestRecipe, file.string(),
                      " is larger than a recipe may be (1 MiB). Data goes after --dataset.");
  return bytes;
}

bool is_named_as_recipe(const fs::path& file) {
  const std::string extension = lower_case(file.extension());
  return extension == ".yaml" || extension == ".yml";
}

YAML::Node load_recipe(const fs::path& file) {
  require<UsageError>(fs::exists(file) && !fs::is_directory(file), file.string(),
                      " is neither an option nor a recipe file. A value with spaces needs quotes.");
  std::string text = read_recipe_bytes(file);
  // yaml-cpp reads UTF-16 and UTF-32, but before 0.8 it does not take a lone CR for the end of a line.
  if (text.find_first_of(std::string_view("\n\0", 2)) == std::string::npos) std::ranges::replace(text, '\r', '\n');
  try {
    const YAML::Node document = YAML::Load(text);
    require<UsageError>(document.IsMap() && has_one_document(text), file.string(),
                        ": a recipe is one YAML mapping, with lines such as `learning-rate: 1e-4`. ", kSlips);
    refuse_ambiguous_pairs(document, file);
    return document;
  } catch (const YAML::DeepRecursion&) {
    fail<UsageError>(file.string(), ": its lists or mappings are nested too deeply for a recipe.");
  } catch (const YAML::Exception& error) {
    fail<UsageError>(file.string(), ":", error.mark.line + 1, ": not valid YAML: ", error.msg, ". ", kSlips);
  }
}

}  // namespace gloam::cli
