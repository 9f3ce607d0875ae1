// From a data file to its token store, which is kept until anything that went into it changes.
#pragma once

#include "data/sources.h"
#include "data/token_store.h"

namespace gloam {

struct Tokenizing {
  fs::path model;  // the folder with the tokenizer
  int64_t vocabulary;
  Json options;  // see python/gloam_worker/options.py
  int64_t processes;
};

class TokenCache {
 public:
  TokenCache(Tokenizing settings, TextWorker& worker);

  // JSON Lines of `input_ids` are read without the worker, and cached only if there are many.
  TokenStore tokens_of(const DataFile& data, int64_t max_rows);

 private:
  fs::path path_for(const DataFile& data);
  uint64_t tokenizer_fingerprint();
  uint64_t settings_fingerprint();
  std::optional<TokenStore> find(const DataFile& data, const fs::path& path);
  TokenStore build(const DataFile& data, const fs::path& path, bool of_token_rows);

  Tokenizing settings_;
  TextWorker* worker_;
  std::optional<uint64_t> tokenizer_fingerprint_;
};

}  // namespace gloam
