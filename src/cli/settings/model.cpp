// Which model a command works on.
#include "base/log.h"
#include "cli/settings.h"

namespace gloam::cli {
namespace {

using enum Kind;

// clang-format off
constexpr auto kInputs = std::to_array<Option>({
    {"model", kText, "FOLDER|ID", "", kAll & ~kInit, "a Hugging Face checkpoint folder, or a hub id; inspect and plan also take a config file (default: the base that --adapter names)"},
    {"adapter", kText, "FOLDER|ID", "", kComputing | kExport | kInspect | kPreview | kPrepare, "a PEFT adapter, with any tokenizer and template that it holds; training starts from it, with its own rank, alpha and targets"},
    {"dataset", kRepeated, "SOURCE", "", kReadingData, "a file of rows in JSON Lines, JSON, Parquet, Arrow, CSV or TSV, a text file, a Megatron corpus, a folder or glob of such files, or a hub id; give several to mix them"},
    {"config", kText, "FILE", "", kInit, "a config.json; tokenizer files beside it are copied too"},
});

constexpr auto kModel = std::to_array<Option>({
    {"layers", kInteger, "N", "", kComputing | kConverting | kInspect, "use only the first N decoder layers", 1},
    {"index-pattern", kText, "FSSF...", "", kComputing | kConverting | kInspect, "share selections by this pattern, not the adapter's or the config's: an F layer runs its indexer"},
    {"rope-theta", kNumber, "X", "", kComputing | kReadingData | kConverting, "the base of RoPE's frequencies, instead of the adapter's or the config's", 1, 1e15},
    {"rope-scaling", kPairs, "JSON", "", kComputing | kReadingData | kConverting, "a scaling of RoPE in transformers' form, such as rope_type=yarn,factor=4; it extends the model's context by its factor"},
    {"dense-warmup", kFlag, "", "false", kComputing & ~kIndexSearch, "attend to every earlier token, and have the indexers that train score them all"},
    {"dtype", kChoice, "auto|float32|bfloat16", "auto", kComputing, "the precision of activations; auto is bfloat16 on a GPU and float32 on a CPU, and a resumed run keeps its own; trained weights are always float32"},
    {"seed", kInteger, "N", "0", kUpdating | kAnswering | kConverting | kEval, "for new weights, the order of samples, and sampling", 0, 9e15},
});
// clang-format on

}  // namespace

constinit const Section kInputsSection{"Inputs", false, kInputs};
constinit const Section kModelSection{"Model", true, kModel};

Options with_adapters_base(Options options, World& world) {
  if (options.given("model") || !options.given("adapter")) return options;
  TextWorker worker;
  const fs::path folder = find_adapter(options.get<std::string>("adapter"), /*with_weights=*/false, worker, world);
  const Json base = LoraConfig::read(folder).config().value("base_model_name_or_path");
  require<UsageError>(base.is_string() && !base.get<std::string>().empty(), "--model is required, since ",
                      (folder / kAdapterConfigFile).string(), " names no base_model_name_or_path.");
  const std::string name = base;
  require<UsageError>(!name.starts_with('/') || fs::exists(name), "the adapter's base was ", name,
                      ", which is not there. Name its new place with --model.");
  log::info("The model is the adapter's base, ", name, ".");
  options.set("model", base);
  return options;
}

Sources sources(const Options& options) {
  return {options.get<std::string>("model"), options.find<std::string>("adapter")};
}

ModelSettings model_settings(const Options& options) {
  return {.layers = options.find<int64_t>("layers"),
          .index_pattern = options.find<std::string>("index-pattern"),
          .dense = options.find<bool>("dense-warmup").value_or(false),
          .rope = {options.find<double>("rope-theta"), options.find<Json>("rope-scaling").value_or(Json())}};
}

JobSettings job_settings(const Options& options) {
  return {sources(options),       model_settings(options),     data_settings(options),
          mesh_settings(options), execution_settings(options), method_settings(options)};
}

}  // namespace gloam::cli
