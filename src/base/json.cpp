#include "base/json.h"

#include "base/error.h"

namespace gloam {
namespace {

// Copying and printing a value recurse, so nesting without a bound could overflow the stack.
constexpr int kMaxNesting = 100;
constexpr uintmax_t kLargestFile = uintmax_t{1} << 24U;

void check_nesting(std::string_view text, std::string_view where) {
  int depth = 0;
  bool quoted = false;
  for (size_t at = 0; at < text.size(); ++at) {
    const char letter = text[at];
    if (letter == '"') {
      quoted = !quoted;
    } else if (quoted) {
      at += letter == '\\' ? 1 : 0;
    } else if (letter == '[' || letter == '{') {
      require(++depth <= kMaxNesting, where, ": JSON nested more than ", kMaxNesting, " levels deep");
    } else if (letter == ']' || letter == '}') {
      --depth;
    }
  }
}

template <typename Value>
Value parse(std::string_view text, std::string_view where) {
  check_nesting(text, where);
  Value value;
  try {
    value = Value::parse(text);
  } catch (const Json::exception& error) {
    const std::string_view reason = error.what();  // "[json.exception.parse_error.101] parse error at ..."
    fail(where, ": not valid JSON: ", reason.substr(reason.find("] ") + 2, 200));
  }
  require(value.is_object(), where, ": expected a JSON object, found ", value.type_name());
  return value;
}

}  // namespace

Json parse_object(std::string_view text, std::string_view where) { return parse<Json>(text, where); }

nlohmann::json parse_table(std::string_view text, std::string_view where) { return parse<nlohmann::json>(text, where); }

Json read_json(const fs::path& path) {
  require(!fs::is_regular_file(path) || fs::file_size(path) <= kLargestFile, path.string(),
          " is larger than a configuration may be (16 MiB). Check that it is the right file.");
  return parse_object(read_file(path), path.string());
}

void write_json(const fs::path& path, const Json& value) {
  write_file(path, value.dump(2, ' ', false, Json::error_handler_t::replace) + "\n");
}

std::string to_line(const Json& value) { return value.dump(-1, ' ', false, Json::error_handler_t::replace); }

std::string excerpt(const Json& value) {
  constexpr size_t kLongest = 60;
  const std::string text = value.dump(-1, ' ', true, Json::error_handler_t::replace);
  return text.size() <= kLongest ? text : text.substr(0, kLongest) + "...";
}

}  // namespace gloam
