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

void write_adapter(const fs::path& folder, const Model& model, const LoraConfig& config, std::vector<Outgoing> tensors,
                   at::ScalarType type, World& world) {
  for (const Parameter& parameter : model.registry().parameters) {
    if (parameter.role == Role::kAdapter) {
      tensors.push_back(sharded_tensor({parameter.name, type, parameter.shape}, parameter, parameter.shard_as_used()));
    }
  }
  write_tensors(folder, kAdapterStem, tensors, world);
  if (world.leads()) write_json(folder / kAdapterConfigFile, config.config().values());
}

}  // namespace gloam
