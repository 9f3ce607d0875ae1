// A JSON configuration, read as it is written. Every getter checks its value, and an error names the file and the key.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/error.h"
#include "base/json.h"

namespace gloam {

class Config {
 public:
  static constexpr int64_t kLargestSize = int64_t{1} << 24U;

  Config(Json values, std::string where) : values_(std::move(values)), where_(std::move(where)) {}
  static Config read(const fs::path& file) { return {read_json(file), file.string()}; }

  const Json& values() const { return values_; }
  const std::string& where() const { return where_; }

  // A key whose value is null counts as absent.
  bool has(const std::string& key) const { return !value(key).is_null(); }
  const Json& value(const std::string& key) const;

  // Without a fallback, the key must be there.
  int64_t integer(const std::string& key, int64_t least, std::optional<int64_t> fallback = std::nullopt) const;
  int64_t size(const std::string& key, std::optional<int64_t> fallback = std::nullopt) const {
    return integer(key, 1, fallback);
  }
  double number(const std::string& key, std::optional<double> fallback = std::nullopt) const;
  bool flag(const std::string& key, bool fallback) const;
  std::string text(const std::string& key, const std::optional<std::string>& fallback = std::nullopt) const;
  std::vector<std::string> texts(const std::string& key) const;
  Config section(const std::string& key) const;

  // This config, with `defaults` for the keys that it lacks.
  Config with_defaults(const Json& defaults) const;

  // For keys that change the mathematics: any value but the implemented one is refused.
  void expect(const std::string& key, const Json& implemented) const;

  template <typename... Parts>
  void check(bool condition, const Parts&... parts) const {
    require(condition, where_, ": ", parts...);
  }

 private:
  void check_kind(bool matches, const std::string& key, const std::string& kind) const;

  Json values_;
  std::string where_;
};

}  // namespace gloam
