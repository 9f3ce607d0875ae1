#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

#include "base/files.h"

namespace gloam {

// Keeps the order of keys, so that a config is written back as it came.
using Json = nlohmann::ordered_json;

// Parses text that must hold one object. An error starts with `where`.
Json parse_object(std::string_view text, std::string_view where);

// The same with sorted keys, for objects of so many keys that looking one up must not take linear time.
nlohmann::json parse_table(std::string_view text, std::string_view where);

Json read_json(const fs::path& path);
void write_json(const fs::path& path, const Json& value);

// One line of JSON. Bytes that are not UTF-8 become replacement characters.
std::string to_line(const Json& value);

// The value, shortened for a message.
std::string excerpt(const Json& value);

}  // namespace gloam
