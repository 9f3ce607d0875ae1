#include "train/export.h"

#include <ranges>

#include "base/log.h"
#include "model/checkpoint_writer.h"
#include "model/inventory.h"
#include "model/loading.h"
#include "ops/float8.h"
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

// Adds an adapter to its base, one matrix at a time, and follows how much of it the saved precision keeps.
class Merger {
 public:
  Merger(const Weights& base, const PeftAdapter& adapter) : base_(&base), adapter_(&adapter) {}

  Tensor merge(const std::string& weight, const std::string& module) {
    const Stored stored = base_->view(weight);
    const Weights& factors = adapter_->factors;
    change_ = at::empty(stored.values.sizes(), at::kFloat);
    ops::multiply({{change_, {{factors.view(factor_name(module, 'B')), factors.view(factor_name(module, 'A'))}}}});
    merged_ = ops::converted(stored, at::kFloat) + change_.mul_(adapter_->config.scale(module));
    base_->release(weight);
    return merged_;
  }

  // Of the matrix that was merged last.
  void witness(Range rows, const Stored& saved) {
    const auto dot = [](const Tensor& a, const Tensor& b) { return (a * b).sum(at::kDouble).item<double>(); };
    const Tensor change = rows_of(change_, rows);
    const Tensor error = ops::converted(saved, at::kFloat) - rows_of(merged_, rows);
    squared_change_ += dot(change, change);
    squared_error_ += dot(error, error);
    error_along_change_ += dot(error, change);
  }

  MergeLoss loss() const {
    if (squared_change_ == 0) return {};
    return {std::max(0.0, -error_along_change_ / squared_change_), std::sqrt(squared_error_ / squared_change_)};
  }

 private:
  const Weights* base_;
  const PeftAdapter* adapter_;
  Tensor change_;
  Tensor merged_;
  double squared_change_ = 0;
  double squared_error_ = 0;
  double error_along_change_ = 0;
};

// Each tensor is stored like the matrices or the norms of the attention that it joins.
void add_new_indexers(CheckpointWriter& writer, const Model& model, const Weights& weights, uint64_t seed) {
  for (const Parameter& parameter : model.registry().parameters) {
    if (parameter.role != Role::kIndexer) continue;
    const std::string attention = parameter.name.substr(0, parameter.name.find("indexer."));
    const Stored like =
        weights.view(attention + (parameter.shape.size() == 2 ? "q_b_proj" : "q_a_layernorm") + ".weight");
    writer.add_computed({parameter.name, like.values.scalar_type(), parameter.shape},
                        [&parameter, seed] { return parameter.initial_values(seed); });
  }
}

// The indexers of shared layers, and what follows the last layer of a model that is cut.
bool is_left_out(const Model& model, const std::string& name) {
  const std::optional<int64_t> layer = layer_of(name);
  if (!layer || !model.registry().carries(name)) return false;
  const bool cut = model.layers() < model.config().size("num_hidden_layers");
  return *layer < model.layers() ? name.find(".indexer.") != std::string::npos : cut;
}

}  // namespace

void write_new_model(const fs::path& config_file, const ModelSettings& model_settings, uint64_t seed,
                     const ExportSettings& settings) {
  const fs::path file = fs::is_directory(config_file) ? config_file / "config.json" : config_file;
  const Mesh mesh;
  const Config config = Config::read(file);
  ModelSettings with_mtp = model_settings;
  with_mtp.mtp = announces_mtp(config, model_settings);
  const Model model(config, with_mtp, mesh);
  const fs::path beside = fs::absolute(file).parent_path();
  // Only a config.json is part of a checkpoint folder, whose tokenizer belongs with it.
  const bool in_checkpoint = file.filename() == "config.json";
  require_room(settings, in_checkpoint ? beside : file);
  if (model.file_config().has("quantization_config") && !settings.type) {
    log::warning("the config's quantization_config is left out. --save-dtype fp8 writes the published FP8 form.");
  }

  World world;
  CheckpointWriter writer(model.own_config(), settings.type, world);
  const at::ScalarType type = settings.type ? at::kFloat : declared_type(model.config());
  for (const Parameter& parameter : model.registry().parameters) {
    writer.add_computed({parameter.name, type, parameter.shape},
                        [&parameter, seed] { return parameter.initial_values(seed); });
  }
  write_into_place(writer, in_checkpoint ? beside : file, settings);
}

std::optional<MergeLoss> export_model(const Sources& sources, const ModelSettings& model_settings,
                                      const ExportSettings& settings) {
  World world;
  TextWorker worker;
  const Mesh mesh;
  const Folders folders = find_folders(sources, /*with_weights=*/true, worker, world, model_settings.layers);
  require_room(settings, folders.model);
  ModelSettings source_settings = model_settings;
  if (settings.new_indexers) source_settings.index_pattern.reset();
  LoadedModel loaded(folders, source_settings, {}, mesh);
  const Model& model = loaded.model();
  const PeftAdapter* adapter = loaded.stored_adapter();
  std::unordered_map<std::string, std::string> replaced;  // a tensor's name in the adapter
  for (const auto& [name, parameter] : loaded.whole_tensors()) replaced.emplace(parameter->name, name);

  std::unordered_map<std::string, std::string> adapted;  // a weight's module
  for (const Projection& projection : model.registry().projections) {
    if (!projection.adapted()) continue;
    require(!projection.is_tied(), "the adapter on ", projection.name(), " cannot be merged: that weight is also ",
            projection.weight_name(), ".");
    adapted.emplace(projection.weight_name(), projection.name());
  }

  std::optional<Merger> merger;
  if (adapter != nullptr) merger.emplace(loaded.weights(), *adapter);
  std::optional<Model> converted;
  if (settings.new_indexers) {
    ModelSettings target_settings = model_settings;
    const std::string mtp = concat("model.layers.", model.layers(), ".eh_proj.weight");
    target_settings.mtp = loaded.weights().find(mtp) != nullptr;
    converted.emplace(with_indexers(model.file_config(), *settings.new_indexers), target_settings, mesh);
  }
  CheckpointWriter writer((converted ? *converted : model).own_config(), settings.type, world);
  if (converted && settings.new_indexers) {
    add_new_indexers(writer, *converted, loaded.weights(), settings.new_indexers->seed);
  }
  for (const TensorInfo& tensor : loaded.weights().list()) {
    if (is_left_out(model, tensor.name)) continue;
    const std::string source = replaced.empty() ? tensor.name : followed_by(model, loaded.weights(), tensor.name);
    if (const auto module = adapted.find(tensor.name); merger && module != adapted.end()) {
      writer.add_computed(tensor, std::bind_front(&Merger::merge, &*merger, tensor.name, module->second),
                          std::bind_front(&Merger::witness, &*merger));
    } else if (const auto whole = replaced.find(source); whole != replaced.end()) {
      writer.add_computed(tensor, [adapter, name = whole->second] { return adapter->factors.view(name).to_float32(); });
    } else {
      writer.add_unchanged(loaded.weights(), tensor);
    }
  }
  write_into_place(writer, folders.model, settings);
  return merger ? std::optional(merger->loss()) : std::nullopt;
}

}  // namespace gloam
