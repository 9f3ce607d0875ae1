#include "weights/inventory.h"

#include "formats/checkpoint.h"
#include "formats/fp8_form.h"

namespace gloam {
namespace {

// GLM-5 and later store the embedding and the head once. Their forerunners store them again with the MTP block.
void add_mtp_copies(const Model& model, std::vector<TensorInfo>& tensors) {
  const std::string model_type = model.file_config().text("model_type");
  if (model_type == "glm_moe_dsa" || model_type == "glm5_next") return;
  const Shape shape{model.config().size("vocab_size"), model.config().size("hidden_size")};
  const std::string& table = model.decoder().embedding.table().name;
  const std::string path = table.substr(0, table.rfind("embed_tokens"));
  for (const char* module : {"embed_tokens", "shared_head.head"}) {
    tensors.push_back({concat(path, "layers.", model.layers(), ".", module, ".weight"), tensors.front().type, shape});
  }
}

}  // namespace

at::ScalarType declared_type(const Config& config) {
  const std::string name = config.text("dtype", config.text("torch_dtype", "float32"));
  config.check(name == "float32" || name == "bfloat16" || name == "float16", "dtype is ", name,
               ", and gloam implements float32, bfloat16 and float16.");
  if (name == "float32") return at::kFloat;
  return name == "bfloat16" ? at::kBFloat16 : at::kHalf;
}

std::vector<TensorInfo> published_tensors(const Config& config, ModelSettings settings) {
  const std::optional<BlockSize> fp8_block = read_block_size(config);
  const Config text = text_config(config);
  settings.mtp_steps = announces_mtp(config, settings) ? 1 : 0;
  const Mesh mesh;
  const Model model(config, settings, mesh);
  const at::ScalarType type = declared_type(text);
  std::vector<TensorInfo> tensors;
  for (const Parameter& parameter : model.registry().parameters) {
    tensors.push_back({parameter.name, is_router_bias(parameter.name) ? at::kFloat : type, parameter.shape});
  }
  if (settings.mtp_steps > 0) add_mtp_copies(model, tensors);
  if (!fp8_block) {
    quantize_as_listed(config, tensors);
    return tensors;
  }
  choose_published_types(config, tensors);
  for (TensorInfo& tensor : tensors) {
    if (tensor.type == at::kFloat8_e4m3fn) tensor = quantized_as(tensor, find_scheme("fp8", "fp8"), *fp8_block);
  }
  return tensors;
}

void Totals::add(const TensorInfo& tensor) {
  for (const TensorInfo& part : tensor.quantized ? std::span(tensor.quantized->parts) : std::span(&tensor, 1)) {
    ++tensors;
    elements += c10::multiply_integers(part.shape);
    bytes += part.bytes();
  }
}

Totals& Totals::operator+=(const Totals& other) {
  tensors += other.tensors;
  elements += other.elements;
  bytes += other.bytes;
  return *this;
}

}  // namespace gloam
