#include "weights/saving.h"

#include "formats/adapter_form.h"
#include "formats/fused_experts.h"
#include "ops/precision/rounding.h"
#include "weights/adapters.h"
#include "weights/architecture.h"

namespace gloam {
namespace {

// Nothing is written for it, since a new file holds zeros.
void add_padding(std::vector<Outgoing>& tensors, const Model& model, const std::map<std::string, StackForm>& stacks,
                 at::ScalarType type) {
  const auto add = [&](const std::string& name, const Shape& shape) {
    tensors.push_back({{name, type, shape}, [](TensorFileWriter& /*writer*/) {}});
  };
  for (const Projection& projection : model.registry().projections) {
    const auto stack = stacks.find(stacked_parameter(projection.name()).value_or(""));
    if (projection.adapted() || stack == stacks.end()) continue;
    add(factor_name(projection.name(), 'A'), {stack->second.rank, projection.inner()});
    add(factor_name(projection.name(), 'B'), {projection.outer(), stack->second.rank});
  }
}

// The copies of the embedding and the head that the adapter came with, unless they have trained.
void add_tables(std::vector<Outgoing>& tensors, const MappedTensors& tables, bool leads) {
  for (const auto& [name, table] : tables) {
    if (std::ranges::any_of(tensors, [&](const Outgoing& tensor) { return tensor.info.name == name; })) continue;
    tensors.push_back({table.info(), [&table, leads](TensorFileWriter& writer) {
                         if (leads) writer.write(table.info().name, Box::whole(table.info().shape), table.view());
                       }});
  }
}

}  // namespace

Outgoing sharded_tensor(const TensorInfo& info, const Parameter& like, const Tensor& shard) {
  return {info, [info, placement = &like.placement, shard](TensorFileWriter& writer) {
            if (!placement->owns_shard()) return;
            writer.write(info.name, placement->shard(),
                         ops::rounded_without_bias(shard, placement->shard(), info).values);
          }};
}

void write_tensors(const fs::path& folder, const std::string& stem, const std::vector<Outgoing>& tensors, World& world,
                   int64_t most_shard_bytes) {
  std::vector<TensorInfo> infos;
  infos.reserve(tensors.size());
  for (const Outgoing& tensor : tensors) infos.push_back(tensor.info);
  TensorFileWriter writer(folder, stem, infos, most_shard_bytes);
  world.together([&] {
    if (world.leads()) writer.create();
  });
  world.together([&] {
    for (const Outgoing& tensor : tensors) tensor.write(writer);
    writer.finish();
  });
}

void write_adapter(const fs::path& folder, const Model& model, const LoraConfig& config, std::vector<Outgoing> tensors,
                   at::ScalarType type, World& world) {
  const std::vector<std::string> modules = adapted_modules(model);
  add_tables(tensors, config.tables(), world.leads());
  add_padding(tensors, model, expert_stacks(config, modules), type);
  for (const Parameter& parameter : model.registry().parameters) {
    if (parameter.role == Role::kAdapter) {
      tensors.push_back(sharded_tensor({parameter.name, type, parameter.shape}, parameter, parameter.shard_as_used()));
    }
  }
  write_tensors(folder, kAdapterStem, tensors, world);
  Json values = saved_config(config, modules, model.file_config().text("model_type"));
  if (!model.decoder().head.is_tied()) values.erase("ensure_weight_tying");  // or PEFT would tie two different copies
  record_architecture(values, model);
  world.together([&] {
    if (world.leads()) write_json(folder / kAdapterConfigFile, values);
  });
}

}  // namespace gloam
