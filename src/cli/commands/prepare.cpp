#include "cli/commands.h"
#include "cli/settings.h"
#include "data/statistics.h"
#include "weights/base_model.h"

namespace gloam::cli {

void run_prepare(const Options& options, World& world) {
  const DataSettings settings = data_settings(options);
  TextWorker worker;
  const Folders folders = find_folders(sources(options), /*with_weights=*/false, worker, world);
  const int64_t vocabulary = text_config(model_config(folders)).size("vocab_size");
  const DataStatistics training(Dataset(settings, folders.text, vocabulary, worker));
  Json facts = training.json();
  std::string text = training.table();
  for (const auto& [name, source] : settings.eval_sets) {
    const DataStatistics statistics(Dataset(settings.applied_to(source), folders.text, vocabulary, worker));
    facts["eval_sets"][name] = statistics.json();
    text += concat("\n\nTo evaluate on, as ", name, ":\n", statistics.table());
  }
  print_result(options, world, facts, text);
}

}  // namespace gloam::cli
