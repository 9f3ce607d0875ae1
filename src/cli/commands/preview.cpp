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

// Which side of a preference a sample is, or nothing.
std::string side_of(const Dataset& dataset, int64_t index) {
  if (dataset.example() == Example::kPair) return index % 2 == 0 ? "chosen" : "rejected";
  if (dataset.example() != Example::kVerdict) return "";
  return dataset.facts(index).at("desirable").get<bool>() ? "desirable" : "undesirable";
}

std::vector<float> weights_of(const Sample& sample) {
  const Tensor weights = sample.column(kWeightsColumn);
  if (!weights.defined()) return {};
  return {weights.const_data_ptr<float>(), weights.const_data_ptr<float>() + sample.size()};
}

Json as_json(const Dataset& dataset, int64_t index) {
  const Sample sample = dataset.sample(index);
  Json line{{"input_ids", sample.ids}, {"labels", sample.labels}, {"source", dataset.origin(index)}};
  if (const std::vector<float> weights = weights_of(sample); !weights.empty()) line["weights"] = weights;
  if (const std::string side = side_of(dataset, index); !side.empty()) line["side"] = side;
  return line;
}

std::string heading_of(const Dataset& dataset, int64_t index) {
  const Sample sample = dataset.sample(index);
  const std::string side = side_of(dataset, index);
  const std::string start = concat(dataset.origin(index), side.empty() ? "" : ", " + side, ": ");
  if (dataset.example() == Example::kPrompt) return concat(start, "a prompt of ", counted(sample.size(), "token"));
  std::set<float> weights;
  const std::vector<float> all = weights_of(sample);
  for (size_t position = 1; position < all.size(); ++position) {
    if (sample.labels[position] != kNoLabel) weights.insert(all[position]);
  }
  std::string weighed;
  if (weights.size() > 1) weighed = concat(", at weights from ", *weights.begin(), " to ", *weights.rbegin());
  if (weights.size() == 1 && *weights.begin() != 1) weighed = concat(", at weight ", *weights.begin());
  return concat(start, counted(sample.size(), "token"), ", ", sample.labelled(), " with loss", weighed);
}

}  // namespace

void run_preview(const Options& options, World& world) {
  const DataSettings settings = data_settings(options);
  TextWorker worker;
  const Folders folders = find_folders(sources(options), /*with_weights=*/false, worker, world);
  const Dataset dataset(settings, folders.text, text_config(model_config(folders)).size("vocab_size"), worker);
  const auto json = options.get<bool>("json");
  const int64_t limit = options.find<int64_t>("limit").value_or(json ? dataset.size() : kSamplesShown);
  const int64_t count = std::min(dataset.examples(), limit) * dataset.samples_per_example();

  if (!json) {
    print("Tokens that carry loss look ");
    print_marked("like this");
    print(".\n");
  }
  for (int64_t index = 0; index < count; ++index) {
    if (json) {
      print(to_line(as_json(dataset, index)) + '\n');
      continue;
    }
    print(concat("\n", heading_of(dataset, index), "\n"));
    bool labelled = false;
    for (const std::string& text : spell(stretches_of(dataset.sample(index)), folders.text, worker)) {
      labelled ? print_marked(text) : print(text);
      labelled = !labelled;
    }
    print("\n");
  }
  if (!json) print(concat("\n", DataStatistics(dataset).table(), "\n"));
}

}  // namespace gloam::cli
