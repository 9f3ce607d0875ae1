// Rows of `input_ids`: the one check of them, whether they come from the user's file or from the worker.
#pragma once

#include "base/json.h"
#include "data/token_store.h"

namespace gloam {

struct TokenRow {
  std::vector<int32_t> ids;
  std::vector<int32_t> labels;
  std::vector<float> weights{};  // or none

  Sample sample() const;
};

Batch batch_of(std::span<const TokenRow> rows);

// Whether the row has anything but `input_ids` and `labels`.
bool needs_worker(const Json& row);

TokenRow read_token_row(const Json& row, const std::string& where, int64_t vocabulary);
void add_token_row(TokenStoreWriter& store, const Json& row, const fs::path& file, RowPlace place, int64_t vocabulary);

// Whether a file starts as JSON Lines of token rows, which need no worker.
bool starts_with_token_row(const fs::path& file);

// False, if some row needs the worker after all.
bool read_token_rows(TokenStoreWriter& store, const fs::path& file, int64_t vocabulary, int64_t max_rows = INT64_MAX);

}  // namespace gloam
