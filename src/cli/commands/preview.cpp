#include "cli/commands.h"
#include "cli/settings.h"
#include "data/statistics.h"
#include "weights/base_model.h"

namespace gloam::cli {
namespace {

constexpr int64_t kSamplesShown = 3;

// Stretches of tokens that alternate between carrying no loss and carrying it. The first token never does.
std::vector<std::vector<int64_t>> stretches_of(const Sample& sample) {
  std::vector<std::vector<int64_t>> stretches(1);
  for (int64_t position = 0; position < sample.size(); ++position) {
    const bool labelled = position > 0 && sample.labels[position] != kNoLabel;
    if (labelled != (stretches.size() % 2 == 0)) stretches.emplace_back();
    stretches.back().push_back(sample.ids[position]);
  }
  return stretches;
}

// A model with no tokenizer has its ids shown.
std::vector<std::string> spell(const std::vector<std::vector<int64_t>>& stretches, const fs::path& model,
                               TextWorker& worker) {
  if (fs::exists(model / "tokenizer_config.json") || fs::exists(model / "tokenizer.json")) {
    return worker.decode(model, stretches);
  }
  std::vector<std::string> texts;
  texts.reserve(stretches.size());
  for (const std::vector<int64_t>& ids : stretches) texts.push_back(concat(" ", join(ids, " "), " "));
  return texts;
}

}  // namespace

void run_preview(const Options& options, World& world) {
  const DataSettings settings = data_settings(options);
  TextWorker worker;
  const Folders folders = find_folders(sources(options), /*with_weights=*/false, worker, world);
  const Dataset dataset(settings, folders.text, text_config(model_config(folders)).size("vocab_size"), worker);
  const auto json = options.get<bool>("json");
  const int64_t count =
      std::min(dataset.size(), options.find<int64_t>("limit").value_or(json ? dataset.size() : kSamplesShown));

  if (!json) {
    print("Tokens that carry loss look ");
    print_marked("like this");
    print(".\n");
  }
  for (int64_t index = 0; index < count; ++index) {
    const Sample sample = dataset.sample(index);
    if (json) {
      print(to_line({{"input_ids", sample.ids}, {"labels", sample.labels}, {"source", dataset.origin(index)}}) + '\n');
      continue;
    }
    print(concat("\n", dataset.origin(index), ": ", counted(sample.size(), "token"), ", ", sample.labelled(),
                 " with loss\n"));
    bool labelled = false;
    for (const std::string& text : spell(stretches_of(sample), folders.text, worker)) {
      labelled ? print_marked(text) : print(text);
      labelled = !labelled;
    }
    print("\n");
  }
  if (!json) print(concat("\n", DataStatistics(dataset).table(), "\n"));
}

}  // namespace gloam::cli
