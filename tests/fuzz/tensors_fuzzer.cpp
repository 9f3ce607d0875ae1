// The input as a safetensors file, as the header of a model's or an adapter's, and as an index of shards.
#include "formats/peft.h"
#include "harness.h"

namespace gloam::fuzz {
namespace {

constexpr uint64_t kMostDataBytes = 4096;

// With as much data as the header asks for, if that is little.
std::string file_with_header(std::string_view header) {
  uint64_t data_bytes = 0;
  may_refuse([&] {
    for (const nlohmann::json& entry : parse_table(header, "")) {
      if (!entry.contains("data_offsets")) continue;
      for (const nlohmann::json& offset : entry["data_offsets"]) {
        if (offset.is_number_unsigned()) data_bytes = std::max(data_bytes, offset.get<uint64_t>());
      }
    }
  });
  const uint64_t length = header.size();
  return concat(std::string_view(reinterpret_cast<const char*>(&length), sizeof length), header,
                std::string(std::min(data_bytes, kMostDataBytes), '\1'));
}

void read_values(const Weights& weights) {
  weights.fingerprint(gloam::ByteSample::kStrides);
  for (const TensorInfo& tensor : weights.list()) weights.view(tensor.name).to_float32().sum();
}

}  // namespace

void read_everywhere(std::string_view input) {
  static const Config kModel(Json::parse(R"({"hidden_size": 2,
      "quantization_config": {"quant_method": "fp8", "weight_block_size": [2, 2]}})"),
                             "config.json");
  static const fs::path kAdapter = put(fs::path("adapter") / kAdapterConfigFile, R"({"r": 1, "peft_version": "0.19.1",
      "target_parameters": ["gate_up_proj", "down_proj"]})")
                                       .parent_path();
  static const fs::path kShards =
      put("shards/a.safetensors", file_with_header(R"({"w": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}})"))
          .parent_path();

  may_refuse([&] { read_safetensors(put("raw.safetensors", input)); });
  const std::string file = file_with_header(input);
  may_refuse([&] { read_values(read_model_weights(put("model/model.safetensors", file).parent_path(), kModel)); });
  put("adapter/adapter_model.safetensors", file);
  may_refuse([&] { read_values(PeftAdapter::read(kAdapter, kModel).factors); });
  put("shards/model.safetensors.index.json", input);
  may_refuse([&] { read_values(read_model_weights(kShards, kModel, in_first_layers(1))); });
}

}  // namespace gloam::fuzz
