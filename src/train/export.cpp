#include "train/export.h"

#include <ranges>

#include "base/log.h"
#include "model/loading.h"
#include "model/saving.h"
#include "ops/multiply.h"
#include "train/loaded_model.h"

namespace gloam {
namespace {

// The files of an earlier checkpoint, config first: without it, no loader takes what remains for a model.
std::vector<fs::path> checkpoint_files(const fs::path& folder) {
  std::vector<fs::path> files;
  for (const fs::path& entry : list_folder(folder)) {
    if (is_checkpoint_file(entry.filename())) {
      files.insert(entry.filename() == "config.json" ? files.begin() : files.end(), entry);
    }
  }
  return files;
}

void require_room(const ExportSettings& settings, const fs::path& source) {
  const fs::path& folder = settings.folder;
  require(!fs::exists(folder) || fs::is_directory(folder), "--output-dir ", folder.string(),
          " is a file, but must be a folder.");
  require(!fs::exists(folder) || !fs::equivalent(folder, source), "--output-dir ", folder.string(),
          " is the folder that this command reads. Choose another.");
  require(!fs::exists(folder / kAdapterConfigFile), "--output-dir ", folder.string(),
          " holds an adapter, which transformers would apply to a model beside it. Choose another.");
  require(settings.overwrite || checkpoint_files(folder).empty(), folder.string(),
          " already holds a checkpoint. Use --overwrite to replace it, or another --output-dir.");
}

// An earlier checkpoint stays whole until the new one is on disk. Other files in the folder are left alone.
void write_into_place(CheckpointWriter& writer, const fs::path& text_folder, const ExportSettings& settings) {
  const fs::path target = settings.folder / "checkpoint";
  begin_staging(target);
  const fs::path staged = staging_path(target);
  try {
    writer.write(staged, text_folder, settings.most_shard_bytes);
  } catch (...) {
    fs::remove_all(staged);
    throw;
  }
  for (const fs::path& file : checkpoint_files(settings.folder)) fs::remove_all(file);
  for (const fs::path& file : checkpoint_files(staged) | std::views::reverse) {
    fs::rename(file, settings.folder / file.filename());
  }
  fs::remove(staged);
}

at::ScalarType declared_type(const Config& config) {
  const std::string name = config.text("dtype", config.text("torch_dtype", "float32"));
  config.check(name == "float32" || name == "bfloat16" || name == "float16", "dtype is ", name,
               ". Choose one with --save-dtype.");
  if (name == "float32") return at::kFloat;
  return name == "bfloat16" ? at::kBFloat16 : at::kHalf;
}

// How much of the adapters' change survives in the saved precision.
struct MergeLoss {
  double change = 0;  // both are sums of squares
  double rounding = 0;
};

Tensor merged(const Weights& base, const std::string& name, const Weights& factors, const std::string& module,
              double scale, at::ScalarType saved_type, MergeLoss& loss) {
  const Stored weight = base.view(name);
  const Tensor change = at::empty(weight.values.sizes(), at::kFloat);
  ops::multiply({{change, {{factors.view(factor_name(module, 'B')), factors.view(factor_name(module, 'A'))}}}});
  const Tensor sum = weight.to_float32() + change.mul_(scale);
  base.release(name);
  loss.change += change.square().sum().item<double>();
  loss.rounding += (sum.to(saved_type) - sum).square().sum().item<double>();
  return sum;
}

}  // namespace

void write_new_model(const fs::path& config_file, const ModelSettings& model_settings, uint64_t seed,
                     const ExportSettings& settings) {
  const fs::path file = fs::is_directory(config_file) ? config_file / "config.json" : config_file;
  const Mesh mesh;
  const Model model(Config::read(file), model_settings, mesh);
  const fs::path beside = fs::absolute(file).parent_path();
  // Only a config.json is part of a checkpoint folder, whose tokenizer belongs with it.
  const bool in_checkpoint = file.filename() == "config.json";
  require_room(settings, in_checkpoint ? beside : file);
  if (model.file_config().has("quantization_config")) {
    log::warning("the config's quantization_config is left out: init writes plain weights.");
  }

  World world;
  CheckpointWriter writer(model.own_config(), settings.type, world);
  const at::ScalarType type = settings.type ? *settings.type : declared_type(model.config());
  for (const Parameter& parameter : model.registry().parameters) {
    writer.add_computed({parameter.name, type, parameter.shape},
                        [&parameter, seed] { return parameter.initial_values(seed); });
  }
  write_into_place(writer, in_checkpoint ? beside : file, settings);
}

void export_model(const Sources& sources, const ModelSettings& model_settings, const ExportSettings& settings) {
  World world;
  TextWorker worker;
  const Mesh mesh;
  const Folders folders = find_folders(sources, /*with_weights=*/true, worker, world);
  require_room(settings, folders.model);
  LoadedModel loaded(folders, model_settings, {}, mesh);
  const Model& model = loaded.model();
  const std::optional<PeftAdapter> adapter =
      folders.adapter ? std::optional(PeftAdapter::read(*folders.adapter)) : std::nullopt;

  std::unordered_map<std::string, std::string> adapted;  // a weight's module
  for (const Projection& projection : model.registry().projections) {
    if (!projection.adapted()) continue;
    require(!projection.is_tied(), "the adapter on ", projection.name(), " cannot be merged: that weight is also ",
            projection.weight_name(), ".");
    adapted.emplace(projection.weight_name(), projection.name());
  }
  const auto is_left_out = [&](const std::string& name) {
    if (!model.registry().carries(name) || name.find(".layers.") == std::string::npos) return false;
    const int64_t layer = std::stoll(name.substr(name.find_first_of("0123456789")));
    const bool cut = model.layers() < model.config().size("num_hidden_layers");
    return layer < model.layers() ? name.find(".indexer.") != std::string::npos : cut;
  };

  MergeLoss loss;
  CheckpointWriter writer(model.own_config(), settings.type, world);
  for (const TensorInfo& tensor : loaded.weights().list()) {
    if (const auto module = adapted.find(tensor.name); adapter && module != adapted.end()) {
      const at::ScalarType saved_type =
          settings.type.value_or(tensor.type == at::kFloat8_e4m3fn ? at::kBFloat16 : tensor.type);
      writer.add_computed(tensor, [&, name = tensor.name, path = module->second, saved_type] {
        return merged(loaded.weights(), name, adapter->factors, path, adapter->config.scale(path), saved_type, loss);
      });
    } else if (!is_left_out(tensor.name)) {
      writer.add_unchanged(loaded.weights(), tensor);
    }
  }
  write_into_place(writer, folders.model, settings);
  if (loss.rounding > 0) {
    log::info("Rounding the merged weights added an error of ", fixed(100 * std::sqrt(loss.rounding / loss.change), 1),
              "% of the adapter's change. --save-dtype float32 keeps all of it.");
  }
}

}  // namespace gloam
