// The input as a recipe, and as JSON Lines of token ids.
#include "cli/options.h"
#include "data/token_rows.h"
#include "harness.h"

namespace gloam::fuzz {

void read_everywhere(std::string_view input) {
  constexpr int64_t kVocabulary = 256;
  const fs::path file = put("input", input);
  may_refuse([&] { cli::Options("train", cli::kTrain, {file}).as_recipe(Json::object()); });
  may_refuse([&] {
    TokenStoreWriter store(file.parent_path() / "tokens");
    if (starts_with_token_row(file)) read_token_rows(store, file, kVocabulary);
  });
}

}  // namespace gloam::fuzz
