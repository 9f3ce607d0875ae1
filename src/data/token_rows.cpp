#include "data/token_rows.h"

#include <algorithm>

#include "base/error.h"

namespace gloam {
namespace {

constexpr size_t kLongestRow = size_t{1} << 24U;  // as in python/gloam_worker/files/rows.py
constexpr size_t kReleasedAtOnce = size_t{1} << 24U;

std::vector<int32_t> read_tokens(const Json& row, const std::string& key, int64_t vocabulary,
                                 const std::string& where) {
  const Json& list = row.at(key);
  if (!list.is_array() || list.empty()) {
    fail(where, ": ", key, " is ", excerpt(list), ", but must be a list of token ids.");
  }
  std::vector<int32_t> tokens;
  tokens.reserve(list.size());
  const bool are_labels = key == "labels";
  for (const Json& token : list) {
    const bool in_vocabulary = token.is_number_unsigned() && token.get<uint64_t>() < static_cast<uint64_t>(vocabulary);
    if (!in_vocabulary && (!are_labels || token.is_number_unsigned() || token != kNoLabel)) {
      fail(where, ": ", key, "[", tokens.size(), "] is ", excerpt(token),
           ", but the model's ids are whole numbers from 0 to ", vocabulary - 1,
           are_labels ? ", and -100 carries no loss." : ".");
    }
    tokens.push_back(token.get<int32_t>());
  }
  return tokens;
}

bool has(const Json& row, const char* key) { return row.contains(key) && !row[key].is_null(); }

bool masks_nothing(const Json& mask, const Json& ids) {
  return mask.is_array() && mask.size() == ids.size() &&
         std::ranges::all_of(mask, [](const Json& entry) { return entry == 1; });
}

// One character more than the limit, if the line is longer.
std::string_view first_line(std::string_view content) {
  content = content.substr(0, kLongestRow + 1);
  return content.substr(0, content.find('\n'));
}

}  // namespace

Sample TokenRow::sample() const {
  if (weights.empty()) return {ids, labels};
  return {ids, labels, {{kWeightsColumn, at::tensor(weights)}}};
}

Batch batch_of(std::span<const TokenRow> rows) {
  std::vector<Sample> samples;
  samples.reserve(rows.size());
  for (const TokenRow& row : rows) samples.push_back(row.sample());
  return Batch(std::move(samples));
}

// Any other key may say what not to teach. The worker alone knows those, and the other layouts and spellings.
bool needs_worker(const Json& row) {
  const auto is_plain = [&](const auto& item) {
    if (item.key() == "input_ids" || item.key() == "labels") return !item.value().is_string();
    return item.key() == "attention_mask" && masks_nothing(item.value(), row["input_ids"]);
  };
  return !has(row, "input_ids") || !std::ranges::all_of(row.items(), is_plain);
}

TokenRow read_token_row(const Json& row, const std::string& where, int64_t vocabulary) {
  TokenRow tokens{read_tokens(row, "input_ids", vocabulary, where), {}};
  tokens.labels = has(row, "labels") ? read_tokens(row, "labels", vocabulary, where) : tokens.ids;
  require(tokens.labels.size() == tokens.ids.size(), where, ": there are ", tokens.ids.size(), " input_ids but ",
          tokens.labels.size(), " labels. They must line up, as in transformers.");
  if (has(row, "weights")) row["weights"].get_to(tokens.weights);  // only the worker passes them on, checked
  return tokens;
}

void add_token_row(TokenStoreWriter& store, const Json& row, const fs::path& file, RowPlace place, int64_t vocabulary) {
  const TokenRow tokens = read_token_row(row, concat(file.native(), ":", place.line), vocabulary);
  store.add(tokens.sample(), place, has(row, "facts") ? to_line(row["facts"]) : "");
}

bool starts_with_token_row(const fs::path& file) {
  const MappedFile mapped(file);
  std::string_view content = mapped.bytes();
  if (content.starts_with("\uFEFF")) content.remove_prefix(std::string_view("\uFEFF").size());
  content.remove_prefix(std::min(content.find_first_not_of(" \t\r\n"), content.size()));
  const std::string_view line = first_line(content);
  return content.empty() || (line.starts_with('{') && line.size() <= kLongestRow &&
                             line.find("\"input_ids\"") != std::string_view::npos && Json::accept(line));
}

bool read_token_rows(TokenStoreWriter& store, const fs::path& file, int64_t vocabulary, int64_t max_rows) {
  const MappedFile mapped(file);
  const std::string_view content = mapped.bytes();
  RowPlace place{0, 0};
  for (size_t at = 0, released = 0; at < content.size() && place.number < max_rows;) {
    const std::string_view text = first_line(content.substr(at));
    const std::string where = concat(file.string(), ":", ++place.line);
    require(text.size() <= kLongestRow, where, ": the row has more than ", grouped_digits(kLongestRow),
            " characters, which is the limit. Cut it into several.");
    if (at - released > kReleasedAtOnce) {
      mapped.release(content.substr(released, at - released));
      released = at;
    }
    at += text.size() + 1;
    if (text.find_first_not_of(" \t\r\uFEFF") == std::string_view::npos) continue;
    const Json row = parse_object(text, where);
    if (needs_worker(row)) return false;
    ++place.number;
    add_token_row(store, row, file, place, vocabulary);
  }
  return true;
}

}  // namespace gloam
