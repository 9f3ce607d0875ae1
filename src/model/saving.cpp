#include "model/saving.h"

namespace gloam {

Outgoing sharded_tensor(const TensorInfo& info, const Parameter& like, const Tensor& shard) {
  return {info, [name = info.name, placement = &like.placement, shard](TensorFileWriter& writer) {
            if (placement->owns_shard()) writer.write(name, placement->shard(), shard);
          }};
}

void write_tensors(const fs::path& folder, const std::string& stem, const std::vector<Outgoing>& tensors, World& world,
                   int64_t most_shard_bytes) {
  std::vector<TensorInfo> infos;
  infos.reserve(tensors.size());
  for (const Outgoing& tensor : tensors) infos.push_back(tensor.info);
  TensorFileWriter writer(folder, stem, infos, most_shard_bytes);
  if (world.leads()) writer.create();
  world.meet();
  for (const Outgoing& tensor : tensors) tensor.write(writer);
  writer.finish();
  world.meet();
}

void write_adapter(const fs::path& folder, const Model& model, const LoraConfig& config, at::ScalarType type,
                   World& world) {
  std::vector<Outgoing> factors;
  for (const Parameter& parameter : model.registry().parameters) {
    if (parameter.role == Role::kAdapter) {
      factors.push_back(sharded_tensor({parameter.name, type, parameter.shape}, parameter, parameter.shard));
    }
  }
  write_tensors(folder, kAdapterStem, factors, world);
  if (world.leads()) write_json(folder / kAdapterConfigFile, config.config().values());
}

CheckpointWriter::CheckpointWriter(Json config, std::optional<at::ScalarType> type, World& world)
    : config_(std::move(config)), type_(type), world_(&world) {}

TensorInfo CheckpointWriter::plan(const TensorInfo& original, bool changed, std::optional<at::ScalarType> exact_type) {
  const bool came_as_fp8 = original.type == at::kFloat8_e4m3fn;
  TensorInfo info = original;
  if (original.name.ends_with(".e_score_correction_bias")) {
    info.type = at::kFloat;  // real ones sit near 34 and differ by tenths, which bfloat16 cannot hold
  } else if (at::isFloatingType(original.type)) {
    info.type = exact_type.value_or(type_.value_or(came_as_fp8 && changed ? at::kBFloat16 : original.type));
  }
  if (info.type == at::kFloat8_e4m3fn) {
    any_fp8_ = true;
  } else if (came_as_fp8) {
    dequantized_.push_back(info.name.substr(0, info.name.rfind('.')));
  }
  return info;
}

// The ranks take turns at whole tensors.
void CheckpointWriter::add_whole(const TensorInfo& info, std::function<Tensor()> values,
                                 std::function<void()> afterwards) {
  const bool own_turn = std::ssize(tensors_) % world_->size() == world_->rank();
  tensors_.push_back(
      {info, [=, values = std::move(values), afterwards = std::move(afterwards)](TensorFileWriter& writer) {
         if (!own_turn) return;
         writer.write(info.name, Box::whole(info.shape), values());
         if (afterwards) afterwards();
       }});
}

void CheckpointWriter::add_unchanged(const Weights& source, const TensorInfo& original) {
  const TensorInfo info = plan(original, /*changed=*/false);
  const auto values = [&source, original, as_it_came = info.type == original.type] {
    const Stored stored = source.view(original.name);
    return as_it_came ? stored.values : stored.to_float32();
  };
  add_whole(info, values, [&source, name = info.name] { source.release(name); });
  if (info.type != at::kFloat8_e4m3fn) return;
  const Tensor scales = source.view(info.name).scales;
  add_whole({info.name + kScaleSuffix, at::kFloat, scales.sizes().vec()}, [scales] { return Tensor(scales); });
}

void CheckpointWriter::add_computed(const TensorInfo& original, std::function<Tensor()> values) {
  add_whole(plan(original, /*changed=*/true), std::move(values));
}

void CheckpointWriter::add_trained(const TensorInfo& original, const Parameter& parameter,
                                   std::optional<at::ScalarType> exact_type) {
  tensors_.push_back(sharded_tensor(plan(original, /*changed=*/true, exact_type), parameter, parameter.shard));
}

// Loaders trust the config over the files, so it must say what they hold.
void CheckpointWriter::describe_precision() {
  if (type_) {
    const char* name = *type_ == at::kFloat ? "float32" : "bfloat16";
    if (config_.contains("torch_dtype")) config_["torch_dtype"] = name;
    if (config_.contains("dtype") || !config_.contains("torch_dtype")) config_["dtype"] = name;
    if (config_.contains("text_config") && config_["text_config"].contains("dtype")) {
      config_["text_config"]["dtype"] = name;
    }
  }
  if (!any_fp8_) {
    config_.erase("quantization_config");
    return;
  }
  for (const std::string& module : dequantized_) {
    config_["quantization_config"]["modules_to_not_convert"].push_back(module);
  }
}

void CheckpointWriter::write(const fs::path& folder, const fs::path& text_folder, int64_t most_shard_bytes) {
  write_tensors(folder, "model", tensors_, *world_, most_shard_bytes);
  if (!world_->leads()) return;
  describe_precision();
  write_json(folder / "config.json", config_);
  for (const fs::path& file : text_files(text_folder)) {
    fs::create_directories((folder / file).parent_path());
    write_file(folder / file, read_file(text_folder / file));
  }
}

}  // namespace gloam
