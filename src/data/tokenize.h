// From a JSON Lines file to its token store.
#pragma once

#include "data/text_worker.h"
#include "data/token_store.h"

namespace gloam {

struct Tokenizing {
  fs::path model;  // the folder with the tokenizer
  int64_t vocabulary;
  std::string earlier_reasoning;
};

// A file of `input_ids` rows is read directly. Any other goes through the worker, and its tokens are cached until the
// file, the tokenizer, the template, the options or gloam change.
TokenStore tokenize(const fs::path& file, const Tokenizing& settings, TextWorker& worker);

}  // namespace gloam
