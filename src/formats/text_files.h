// What a checkpoint or an adapter holds beside its weights and its config: the tokenizer, the chat templates, the
// settings of generation and of the processor, and the code that an auto_map names, which gloam copies and never runs.
#pragma once

#include <map>
#include <set>

#include "formats/config.h"

namespace gloam {

// Those of a folder, relative to it.
std::vector<fs::path> text_files(const fs::path& folder);

// Those, the weights and config.json, which comes first: without it, no loader takes what remains for a model.
std::vector<fs::path> checkpoint_files(const fs::path& folder);

// They are held in memory, so that a result gets them whatever happens to the folder meanwhile.
class TextFiles {
 public:
  TextFiles() = default;
  explicit TextFiles(const fs::path& folder);

  bool empty() const { return contents_.empty(); }
  uint64_t fingerprint() const;

  // The id of the tokenizer's end token, if it has one among its added tokens.
  std::optional<int64_t> tokenizers_end() const;

  // An adapter's tokenizer and its templates each replace these whole, and any other file replaces its namesake.
  void overlay(TextFiles adapter);

  // Whether a checkpoint has this chat template, or none of its own.
  bool has_template_of(const fs::path& folder) const;
  // `source` becomes the only chat template.
  void replace_templates(const std::string& source);
  // Puts Jinja source around every chat template, of which any end that starts with `drop_from` goes first.
  void wrap_templates(const std::string& before, const std::string& after, const std::string& drop_from);

  // Makes generation stop at these tokens too. `model` is the config of the language model.
  void add_end_tokens(const std::vector<int64_t>& ids, const Config& model);

  // Makes a config.json agree with these files: it gains the end tokens that were added, and names no missing code.
  void describe_in(Json& config) const;

  // Refuses to hand on a file that a link has brought in from elsewhere on the machine.
  void require_own() const;
  // After any config.json, which decides what code goes with them.
  void write(const fs::path& folder) const;

 private:
  Config parsed(const std::string& name) const;
  void store(const std::string& name, const Json& values);
  // transformers reads templates from three kinds of file. This moves them all to the kind that it prefers.
  void unpack_templates();
  bool has_template() const;
  void erase_if(bool (*matches)(std::string_view name));

  std::map<std::string, std::string> contents_;  // by their paths in the folder
  std::map<std::string, fs::path> origins_;      // of those that were read from a folder
  std::set<std::string> linked_from_outside_;
  std::vector<int64_t> added_ends_;
};

}  // namespace gloam
