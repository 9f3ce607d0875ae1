#include "tasks/export.h"

#include "base/log.h"
#include "model/index_pattern.h"
#include "ops/matmul.h"
#include "ops/precision/float8.h"
#include "tasks/export_folder.h"
#include "tasks/habits.h"
#include "weights/average.h"
#include "weights/inventory.h"
#include "weights/loaded_model.h"
#include "weights/loading.h"
#include "weights/serving.h"

namespace gloam {
namespace {

// Adds an adapter to its base, one matrix at a time, and follows how much of it the saved precision keeps.
class Merger {
 public:
  Merger(const Weights& base, const PeftAdapter& adapter) : base_(&base), adapter_(&adapter) {}

  Tensor merge(const std::string& weight, const std::string& module) {
    const Stored stored = base_->view(weight);
    const Weights& factors = adapter_->factors;
    const int64_t rank = adapter_->config.rank(module);
    factors.check(factor_name(module, 'A'), {rank, stored.shape().back()});
    factors.check(factor_name(module, 'B'), {stored.shape().front(), rank});
    change_ = at::empty(stored.shape(), at::kFloat);
    ops::run_matmuls(ops::kFloat32Kernels,
                     {{change_, {{factors.view(factor_name(module, 'B')), factors.view(factor_name(module, 'A'))}}}});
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
    const int64_t layer = parameter.in_mtp_block ? model.config().size("num_hidden_layers") : parameter.unit - 1;
    const char* module = parameter.shape.size() == 2 ? "q_b_proj" : "q_a_layernorm";
    const TensorInfo* like = weights.find(concat("model.layers.", layer, ".self_attn.", module, ".weight"));
    writer.add_new({parameter.name, like->type, parameter.shape},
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

// The module of each weight that the adapter has factors for. gloam may not run it, as it does not a vision tower.
std::unordered_map<std::string, std::string> adapted_weights(const LoadedModel& loaded) {
  std::unordered_map<std::string, std::string> modules;
  const Model& model = loaded.model();
  for (const Projection& projection : model.registry().projections) {
    if (projection.adapted() && !projection.is_tied()) modules.emplace(projection.weight_name(), projection.name());
  }
  const PeftAdapter* adapter = loaded.stored_adapter();
  if (adapter == nullptr) return modules;
  for (const std::string& module : adapter->modules()) {
    const std::string weight = module + ".weight";
    if (!model.registry().carries(weight) || is_left_out(model, weight)) continue;
    const TensorInfo* stored = loaded.weights().find(weight);
    require(stored != nullptr && stored->shape.size() == 2, adapter->factors.where(), ": the factors of ", module,
            " cannot be merged, since the model has no such matrix. Merge this adapter with PEFT.");
    modules.emplace(weight, module);
  }
  return modules;
}

// The adapter's name for each weight that it holds whole. gloam may not run it either.
std::unordered_map<std::string, std::string> replaced_weights(const LoadedModel& loaded) {
  std::unordered_map<std::string, std::string> names;
  const PeftAdapter* adapter = loaded.stored_adapter();
  if (adapter == nullptr) return names;
  std::unordered_set<std::string> placed;
  for (const auto& [name, parameter] : loaded.whole_tensors()) {
    names.emplace(parameter->name, name);
    placed.insert(name);
  }
  for (const auto& [name, table] : adapter->config.tables()) placed.insert(name);
  for (const std::string& module : adapter->modules()) {
    placed.insert({factor_name(module, 'A'), factor_name(module, 'B')});
  }
  for (const TensorInfo& tensor : adapter->factors.list()) {
    if (placed.contains(tensor.name)) continue;
    const std::string weight = tensor.name.substr(kPeftPrefix.size());
    if (is_left_out(loaded.model(), weight)) continue;
    const TensorInfo* stored = loaded.weights().find(weight);
    require(stored != nullptr && stored->shape == tensor.shape, adapter->factors.where(), ": ", tensor.name,
            " cannot be merged, since the model has no such tensor. Merge this adapter with PEFT.");
    names.emplace(weight, tensor.name);
  }
  return names;
}

// Factors on a tied head leave the embedding alone, so merging them gives the head a matrix of its own.
const Projection* head_to_untie(const Model& model) {
  const auto& projections = model.registry().projections;
  const auto found =
      std::ranges::find_if(projections, [](const Projection& each) { return each.is_tied() && each.adapted(); });
  return found == projections.end() ? nullptr : &*found;
}

// Each tensor goes as it came, merged with its factors, replaced by the adapter's, or averaged. Its copies follow it.
// `merger` is null without an adapter, and `average` without other checkpoints.
void add_tensors(CheckpointWriter& writer, const LoadedModel& loaded, Merger* merger, const Average* average) {
  const Model& model = loaded.model();
  const std::unordered_map<std::string, std::string> adapted = adapted_weights(loaded);
  const std::unordered_map<std::string, std::string> replaced = replaced_weights(loaded);
  const auto add_merged = [&](const TensorInfo& tensor, const std::string& source, const std::string& module) {
    writer.add_changed(tensor, module + ".weight", std::bind_front(&Merger::merge, merger, source, module),
                       std::bind_front(&Merger::witness, merger));
  };
  const Projection* head = head_to_untie(model);
  const std::string own_head = head != nullptr ? head->name() + ".weight" : "";

  for (const TensorInfo& tensor : loaded.weights().list()) {
    if (is_left_out(model, tensor.name) || tensor.name == own_head) continue;
    const std::string source = followed_by(model, loaded.weights(), tensor.name);
    if (const auto module = adapted.find(source); module != adapted.end()) {
      add_merged(tensor, source, module->second);
    } else if (const auto whole = replaced.find(source); whole != replaced.end()) {
      writer.add_changed(tensor, source, [adapter = loaded.stored_adapter(), name = whole->second] {
        return adapter->factors.view(name).to_float32();
      });
    } else if (average != nullptr && !average->is_same_in_all(source)) {
      writer.add_changed(tensor, source, std::bind_front(&Average::of, average, source));
    } else {
      writer.add_unchanged(loaded.weights(), tensor, source);
    }
    if (head != nullptr && tensor.name == head->weight_name()) {
      require(!replaced.contains(source), "the adapter has both factors on ", head->name(), " and a copy of ", source,
              ", to which that is tied. Merge this adapter with PEFT.");
      add_merged({own_head, tensor.type, tensor.shape}, source, head->name());
    }
  }
}

}  // namespace

void write_new_model(const fs::path& config_file, const ModelSettings& model_settings, uint64_t seed,
                     const ExportSettings& settings) {
  const fs::path file = fs::is_directory(config_file) ? config_file / "config.json" : config_file;
  const Mesh mesh;
  const Config config = Config::read(file);
  ModelSettings with_mtp = model_settings;
  with_mtp.mtp_steps = announces_mtp(config, model_settings) ? 1 : 0;
  const Model model(config, with_mtp, mesh);
  if (!model_settings.index_pattern) require_one_index_pattern(model.config());
  // Only a config.json is part of a checkpoint folder, whose tokenizer belongs with it.
  const fs::path source = file.filename() == "config.json" ? fs::absolute(file).parent_path() : file;
  const TextFiles text(source);
  text.require_own();
  const Json saved_config = model.own_config();
  require_dense_layers_first(saved_config);
  if (model.file_config().has("quantization_config") && !settings.type && !settings.four_bits) {
    log::info(
        "The config's quantization_config is left out. --save-dtype fp8, nvfp4 or int4 writes a quantised model.");
  }

  World world;
  CheckpointWriter writer(saved_config, settings.type, world);
  std::optional<Quantizer> quantizer;
  if (settings.four_bits) writer.quantize_with(quantizer.emplace(*settings.four_bits));
  const at::ScalarType type = settings.type ? at::kFloat : declared_type(model.config());
  for (const Parameter& parameter : model.registry().parameters) {
    writer.add_new({parameter.name, type, parameter.shape},
                   [&parameter, seed] { return parameter.initial_values(seed); });
  }
  ExportFolder(settings.folder, settings.overwrite, source).write(writer, text, settings.most_shard_bytes);
}

ExportResult export_model(const Sources& sources, const ModelSettings& model_settings, const ExportSettings& settings) {
  World world;
  TextWorker worker;
  const Mesh mesh;
  const Folders folders = find_folders(sources, /*with_weights=*/true, worker, world, model_settings.layers);
  ModelSettings source_settings = model_settings;
  if (settings.new_indexers) source_settings.index_pattern.reset();
  const LoadedModel loaded(folders, source_settings, {}, mesh);
  const Model& model = loaded.model();
  loaded.require_one_pattern();
  require_servable(model);
  const TextFiles text = text_as_merged(folders, worker);
  text.require_own();

  std::optional<Model> converted;
  if (settings.new_indexers) {
    ModelSettings target_settings = model_settings;
    const std::string mtp = concat("model.layers.", model.layers(), ".eh_proj.weight");
    target_settings.mtp_steps = loaded.weights().find(mtp) != nullptr ? 1 : 0;
    converted.emplace(with_indexers(model.file_config(), *settings.new_indexers), target_settings, mesh);
  }
  const Json config = (converted ? *converted : model).own_config();
  CheckpointWriter writer(head_to_untie(model) != nullptr ? with_untied_head(config) : config, settings.type, world);
  std::optional<Quantizer> quantizer;
  if (settings.four_bits) writer.quantize_with(quantizer.emplace(*settings.four_bits, &loaded.weights()));
  if (converted && settings.new_indexers) {
    add_new_indexers(writer, *converted, loaded.weights(), settings.new_indexers->seed);
  }
  std::optional<Merger> merger;
  if (const PeftAdapter* adapter = loaded.stored_adapter()) merger.emplace(loaded.weights(), *adapter);
  for (const fs::path& other : settings.averaged) {
    require(!lies_within(other, settings.folder) || !lies_within(settings.folder, other), "--output-dir ",
            settings.folder.string(), " is one of the checkpoints to average. Choose another.");
  }
  const Average average(loaded.weights(), settings.averaged);
  add_tensors(writer, loaded, merger ? &*merger : nullptr, settings.averaged.empty() ? nullptr : &average);
  ExportFolder(settings.folder, settings.overwrite, folders.model).write(writer, text, settings.most_shard_bytes);
  return {merger ? std::optional(merger->loss()) : std::nullopt,
          quantizer ? std::optional(quantizer->error()) : std::nullopt};
}

}  // namespace gloam
