// The options and commands of ms-swift, LLaMA-Factory, Axolotl and TRL, and what each is in gloam.
#pragma once

#include <optional>
#include <string>

namespace gloam::cli::foreign {

struct Term {
  enum Kind : uint8_t {
    kRenamed,   // ours takes the same value
    kRelated,   // ours does the job with another value
    kNeedless,  // leaving it out changes no result
    kMissing,
  };

  std::string_view names;  // with spaces between them. One that ends in * stands for all that begin so.
  Kind kind;
  std::string_view ours;    // an option without its dashes, or nothing
  std::string_view remark;  // a clause, or nothing
};

// `name` has underscores or hyphens, and no dashes before it. Null if the table does not have it.
const Term* find_term(std::string name);

// "is --tuner here.", or "has no counterpart: gloam reads text only."
std::string explain(const Term& term);

// What to run in place of a command of theirs, as a sentence.
std::optional<std::string_view> instead_of_command(std::string_view name);

}  // namespace gloam::cli::foreign
