#include "harness.h"

#include <unistd.h>

#include <fstream>
#include <random>

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"

namespace gloam::fuzz {
namespace {

void list_values(Json& value, std::vector<Json*>& values) {  // NOLINT(misc-no-recursion): parse_object bounds the depth
  if (!value.is_structured()) return;
  for (Json& inner : value) {
    values.push_back(&inner);
    list_values(inner, values);
  }
}

// Changed bytes seldom leave JSON whole, so this changes one value. Nothing, if the text is not a JSON object.
std::optional<std::string> with_another_value(std::string_view text, unsigned seed) {
  static const Json kAwkward = Json::parse(R"([null, true, false, 0, 1, 2, 3, 7, -1, -100, 0.5, 1e-320, 1e308, 1024,
      16777216, 2147483648, 2305843009213693952, 18446744073709551615, "", "x", ".", [], [0], [[]], [""], {}, {"": 0}])");
  Json document;
  may_refuse([&] { document = parse_object(text, ""); });
  std::vector<Json*> values;
  list_values(document, values);
  if (values.empty()) return std::nullopt;
  std::mt19937 random(seed);
  const Json replacement = random() % 4 == 0 ? *values[random() % values.size()] : kAwkward[random() % kAwkward.size()];
  *values[random() % values.size()] = replacement;
  return to_line(document);
}

}  // namespace

fs::path put(const fs::path& name, std::string_view content) {
  const fs::path path = fs::temp_directory_path() / concat("gloam-fuzz-", getpid()) / name;
  fs::create_directories(path.parent_path());
  fs::remove(path);  // a mapping of the earlier file may live on
  std::ofstream(path, std::ios::binary) << content;
  return path;
}

void may_refuse(const std::function<void()>& read) {
  try {
    read();
  } catch (const Error&) {  // NOLINT(*-empty-catch): a refusal is a right answer
  }
}

}  // namespace gloam::fuzz

// NOLINTBEGIN(readability-identifier-naming): libFuzzer's names
extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t most);

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t most, unsigned seed) {
  const std::string_view input(reinterpret_cast<const char*>(data), size);
  const auto changed = seed % 2 == 0 ? gloam::fuzz::with_another_value(input, seed) : std::nullopt;
  if (!changed || changed->size() > most) return LLVMFuzzerMutate(data, size, most);
  std::ranges::copy(*changed, data);
  return changed->size();
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  gloam::log::set_quiet(true);
  gloam::fuzz::read_everywhere({reinterpret_cast<const char*>(data), size});
  return 0;
}
// NOLINTEND(readability-identifier-naming)
