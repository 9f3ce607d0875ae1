#include "base/printable.h"

#include <algorithm>
#include <bit>
#include <iomanip>

#include "base/json.h"
#include "base/text.h"

namespace gloam {
namespace {

bool is_control(uint32_t code) {
  const auto within = [code](uint32_t first, uint32_t last) { return first <= code && code <= last; };
  return (code < 0x20 && code != '\n' && code != '\t') || within(0x7f, 0x9f) ||
         within(0x2028, 0x202e) ||  // the separators of lines and paragraphs; bidirectional embeddings and overrides
         within(0x2066, 0x2069);    // bidirectional isolates
}

// `character` is one whole sequence of UTF-8.
uint32_t code_of(std::string_view character) {
  const auto first = static_cast<uint8_t>(character.front());
  uint32_t code = first & (0x7fU >> static_cast<unsigned>(std::countl_one(first)));
  for (const char byte : character.substr(1)) code = code << 6U | (static_cast<uint8_t>(byte) & 0x3fU);
  return code;
}

}  // namespace

std::string printable(std::string_view text) {
  if (std::ranges::all_of(text, [](char byte) { return byte == '\n' || (' ' <= byte && byte <= '~'); })) {
    return std::string(text);
  }
  const auto valid = Json::parse(to_line(text)).get<std::string>();
  std::string shown;
  for (std::string_view rest = valid; !rest.empty();) {
    const std::string_view character = rest.substr(0, std::max(std::countl_one(static_cast<uint8_t>(rest[0])), 1));
    if (const uint32_t code = code_of(character); is_control(code)) {
      shown += concat("\\u", std::hex, std::setfill('0'), std::setw(4), code);
    } else {
      shown += character;
    }
    rest.remove_prefix(character.size());
  }
  return shown;
}

std::optional<std::string> utf8_text(std::string bytes) {
  constexpr std::string_view kByteOrderMark = "\uFEFF";
  if (bytes.starts_with(kByteOrderMark)) bytes.erase(0, kByteOrderMark.size());
  if (Json::parse(to_line(bytes)) != bytes) return std::nullopt;
  return bytes;
}

}  // namespace gloam
