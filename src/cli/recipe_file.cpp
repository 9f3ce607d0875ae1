#include "cli/recipe_file.h"

#include <iconv.h>
#include <yaml-cpp/depthguard.h>
#include <yaml-cpp/eventhandler.h>

#include <algorithm>
#include <fstream>

#include "base/error.h"

namespace gloam::cli {
namespace {

constexpr std::streamsize kLargestRecipe = std::streamsize{1} << 20U;

// It may be a pipe, whose size is not known.
std::string read_bounded(const fs::path& file) {
  std::ifstream stream(file, std::ios::binary);
  require_system(stream.is_open(), "cannot open ", file.string());
  std::string bytes(kLargestRecipe + 1, '\0');
  bytes.resize(stream.read(bytes.data(), std::ssize(bytes)).gcount());
  require<UsageError>(std::ssize(bytes) <= kLargestRecipe, file.string(),
                      " is larger than a recipe may be (1 MiB). Data goes after --dataset.");
  return bytes;
}

// Null for UTF-8. Without a byte-order mark, wider encodings show in the zeros of a first character that is ASCII.
const char* wide_encoding_of(std::string_view bytes) {
  if (bytes.size() < 4) return nullptr;
  if (bytes[0] == 0 && bytes[1] == 0) return "UTF-32BE";
  if (bytes[2] == 0 && bytes[3] == 0) return "UTF-32LE";
  if (bytes.starts_with("\xFE\xFF") || bytes[0] == 0) return "UTF-16BE";
  return bytes.starts_with("\xFF\xFE") || bytes[1] == 0 ? "UTF-16LE" : nullptr;
}

std::string as_utf8(std::string bytes, const fs::path& file) {
  const char* encoding = wide_encoding_of(bytes);
  if (encoding == nullptr) return bytes;
  iconv_t converter = iconv_open("UTF-8", encoding);
  require_system(reinterpret_cast<intptr_t>(converter) != -1, "cannot convert ", file.string(), " from ", encoding);
  std::string text(2 * bytes.size(), '\0');
  char* from = bytes.data();
  char* to = text.data();
  size_t unread = bytes.size();
  size_t room = text.size();
  iconv(converter, &from, &unread, &to, &room);
  iconv_close(converter);
  require<UsageError>(unread == 0, file.string(), " starts as ", encoding, ", but byte ", bytes.size() - unread + 1,
                      " is not. Save it as UTF-8.");
  text.resize(text.size() - room);
  return text;
}

// Text that was pasted from a page may hold spaces that YAML takes for letters, and old Macs end lines with CR.
std::string with_plain_spacing(std::string text, const fs::path& file) {
  if (text.find('\n') == std::string::npos) std::ranges::replace(text, '\r', '\n');
  const auto refuse = [&](std::string_view part, const char* message) {
    const size_t at = text.find(part);
    if (at == std::string::npos) return;
    fail<UsageError>(file.string(), ":", std::ranges::count(text.substr(0, at), '\n') + 1, ": ", message);
  };
  refuse(":\u00A0", "a no-break space follows the colon. Type an ordinary space there.");
  if (text.starts_with("```")) refuse("```", "remove the Markdown fence.");
  refuse({"\0", 1}, "a zero byte is not text. Save the recipe as UTF-8.");
  return text;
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

YAML::Node load_recipe(const fs::path& file) {
  require<UsageError>(fs::exists(file) && !fs::is_directory(file), file.string(),
                      " is neither an option nor a recipe file. A value with spaces needs quotes.");
  const std::string text = with_plain_spacing(as_utf8(read_bounded(file), file), file);
  try {
    const YAML::Node document = YAML::Load(text);
    require<UsageError>(document.IsMap() && has_one_document(text), file.string(),
                        ": a recipe is one YAML mapping, with lines such as `learning-rate: 1e-4`.");
    return document;
  } catch (const YAML::DeepRecursion&) {
    fail<UsageError>(file.string(), ": its lists or mappings are nested too deeply for a recipe.");
  } catch (const YAML::Exception& error) {
    fail<UsageError>(file.string(), ":", error.mark.line + 1, ": not valid YAML: ", error.msg);
  }
}

}  // namespace gloam::cli
