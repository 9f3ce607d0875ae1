// A command's options, from its flags, its recipe and the defaults, in that order of precedence.
#pragma once

#include <initializer_list>
#include <optional>
#include <set>

#include "base/error.h"
#include "base/json.h"
#include "cli/option_table.h"

namespace gloam::cli {

// The options that settle the same thing as this one. A flag for it sets aside their values in a recipe or an earlier
// run.
std::vector<std::string> rivals_of(const std::string& name);

// Null if the command has no such option.
const Option* find_option(const std::string& name, Commands command);

class Options {
 public:
  // Every value is checked here, and a wrong one is a UsageError.
  Options(std::string_view command_name, Commands command, const std::vector<std::string>& arguments);

  Commands command() const { return command_; }

  // The one argument that is no option: the recipe, or what `translate` reads.
  const std::optional<std::string>& file() const { return file_; }

  // Whether the user set it, as opposed to the default.
  bool given(const std::string& name) const { return given_.contains(name); }

  // Whether the command line set it, as opposed to the recipe.
  bool flagged(const std::string& name) const { return flagged_.contains(name); }

  // The recipe's value, also for a key of `train` that this command does not have.
  std::optional<Json> in_recipe(const std::string& name) const {
    return recipe_.contains(name) ? std::optional<Json>(std::in_place, recipe_[name]) : std::nullopt;
  }

  // As if it had been given, but no warning names it. `value` is in the form that `find` returns. Null takes back what
  // was given, and leaves the default.
  void set(const std::string& name, const Json& value);

  // As if the recipe had these keys too, where it has no such key itself.
  void extend_recipe(const Json& values);
  // The options of `gloam train` with this recipe.
  Options for_training() const;

  // A flag may switch a recipe's tuner or optimizer, and leave some of its keys with nothing to do.
  void warn_unused(std::initializer_list<const char*> names, const char* reason) const;

  // Nothing for an option with no value, or one that this command does not have.
  template <typename Value>
  std::optional<Value> find(const std::string& name) const {
    return values_.contains(name) ? std::optional(values_[name].get<Value>()) : std::nullopt;
  }

  template <typename Value>
  Value get(const std::string& name) const {
    require<UsageError>(values_.contains(name), "--", name, " is required. See `gloam ", command_name_, " --help`.");
    return values_[name].get<Value>();
  }

  template <typename Value>
  Value choose(const std::string& name, std::initializer_list<std::pair<std::string_view, Value>> meanings) const {
    const auto word = get<std::string>(name);
    return std::ranges::find(meanings, word, &std::pair<std::string_view, Value>::first)->second;
  }

  // By flag, with null for those that have no value.
  Json defining_result() const { return select(true); }
  Json all() const { return select(false); }

  // Every option that has a value and an effect, defaults included, as a recipe that gives the same run. `instead`
  // holds values that depend on others, by flag, or null for an option to leave out.
  std::string as_recipe(const Json& instead) const;

 private:
  std::string explain_unknown(const std::string& name, const std::string& shown) const;
  void refuse_unknown(const std::vector<std::string>& explanations) const;
  Json read_flags(const std::vector<std::string>& arguments);
  void read_recipe(const fs::path& file);
  Json select(bool only_defining) const;

  std::string command_name_;
  Commands command_;
  Json defaults_ = Json::object();
  Json recipe_ = Json::object();
  std::set<std::string> flagged_;
  Json given_ = Json::object();
  Json values_ = Json::object();
  mutable std::set<std::string> unused_;  // those that `warn_unused` was told of, and a recipe is better without
  std::optional<std::string> file_;
};

}  // namespace gloam::cli
