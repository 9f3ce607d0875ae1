#include "formats/tensor_names.h"

#include <regex>

#include "formats/checkpoint.h"
#include "formats/config_defaults.h"

namespace gloam {
namespace {

using Renaming = std::pair<std::string_view, std::string_view>;

constexpr auto kRenamings = std::to_array<Renaming>({{".self_attn.forget_gate.", ".self_attn."},
                                                     {".attn_hc.", ".hc_attn_"},
                                                     {".ffn_hc.", ".hc_ffn_"},
                                                     {"_moe.router.weight", "_moe.router.layer.weight"},
                                                     {"_moe.input_linear.weight", "_moe.experts.gate_up_proj"},
                                                     {"_moe.output_linear.weight", "_moe.experts.down_proj"}});

std::string renamed(std::string name, const Config& config) {
  const auto apply = [&](Renaming renaming) {
    const auto [theirs, ours] = renaming;
    if (const size_t at = name.find(theirs); at != std::string::npos) name.replace(at, theirs.size(), ours);
  };
  std::ranges::for_each(kRenamings, apply);
  // The text of a multimodal model keeps that one's names when it is saved alone.
  if (!config.has("text_config")) apply({"model.language_model.", "model."});
  return name;
}

// The names of the equal pieces that lie one after the other in a tensor, and the shape of each.
struct Pieces {
  std::vector<std::string> names;
  Shape shape;
};

// `stack` is [experts, projections * rows, columns], and holds either weights or their FP8 scales.
Pieces experts_in(const TensorInfo& stack, const std::vector<std::string>& projections, const Config& config) {
  const Shape& shape = stack.shape;
  const int64_t count = std::ssize(projections);
  const int64_t experts = routed_experts(config);
  config.check(shape.size() == 3 && shape[0] == experts && shape[1] % count == 0, "the tensor ", stack.name,
               " has shape ", at::IntArrayRef(shape), ", which is not that of ", experts, " stacked experts.");
  const std::string bank = stack.name.substr(0, stack.name.rfind('.'));
  const char* suffix = stack.name.ends_with(kScaleSuffix) ? kScaleSuffix : "";
  Pieces pieces{{}, {shape[1] / count, shape[2]}};
  for (int64_t expert = 0; expert < experts; ++expert) {
    for (const std::string& projection : projections) {
      pieces.names.push_back(concat(bank, ".", expert, ".", projection, ".weight", suffix));
    }
  }
  return pieces;
}

// KDA's three convolutions, which transformers joins by channels.
Pieces filters_in(const TensorInfo& joined, const Config& config) {
  const Shape& shape = joined.shape;
  config.check(shape.size() == 3 && shape[0] % 3 == 0, "the tensor ", joined.name, " has shape ",
               at::IntArrayRef(shape), ", which is not that of three joined convolutions.");
  const std::string attention = joined.name.substr(0, joined.name.rfind("conv1d."));
  Pieces pieces{{}, {shape[0] / 3, shape[1], shape[2]}};
  for (const char letter : {'q', 'k', 'v'}) pieces.names.push_back(concat(attention, letter, "_conv1d.weight"));
  return pieces;
}

std::optional<Pieces> pieces_of(const TensorInfo& tensor, const Config& text, int64_t block_rows) {
  const auto is = [&](const std::string& ending) {
    return tensor.name.ends_with(ending) || tensor.name.ends_with(ending + kScaleSuffix);
  };
  if (tensor.name.ends_with(".self_attn.conv1d.weight")) return filters_in(tensor, text);
  if (is(".experts.down_proj")) return experts_in(tensor, {"down_proj"}, text);
  if (!is(".experts.gate_up_proj")) return std::nullopt;
  Pieces pieces = experts_in(tensor, {"gate_proj", "up_proj"}, text);
  text.check(tensor.type != at::kFloat8_e4m3fn || pieces.shape[0] % block_rows == 0, "an FP8 block of ", tensor.name,
             " spans gate_proj and up_proj. Have transformers dequantise the model, and save it again.");
  return pieces;
}

Shape dense_strides(const Shape& shape) {
  Shape strides(shape.size(), 1);
  for (size_t axis = shape.size(); axis > 1; --axis) strides[axis - 2] = strides[axis - 1] * shape[axis - 1];
  return strides;
}

}  // namespace

MappedTensors with_published_names(MappedTensors tensors, const Config& config) {
  const Config text = text_config(config);
  const int64_t block_rows = read_block_size(config).value_or(std::array<int64_t, 2>{1, 1})[0];
  // A model that was saved without its head has no prefix. Of two tied tensors, a writer may have kept either.
  const std::string prefix = tensors.contains("embed_tokens.weight") ? "model." : "";
  const bool has_table = std::ranges::any_of(tensors, [](const auto& entry) {
    return entry.first.ends_with("embed_tokens.weight") && !layer_of(entry.first).has_value();
  });
  const bool head_is_table = !has_table && text.flag("tie_word_embeddings", false);

  MappedTensors published;
  const auto add = [&](MappedTensor tensor) {
    const std::string name = tensor.info().name;
    config.check(published.emplace(name, std::move(tensor)).second, "its weights hold ", name,
                 " twice: under that name, and under transformers' own. The folder may mix two checkpoints.");
  };
  for (auto& [name, tensor] : tensors) {
    const TensorInfo info{prefix + renamed(name, config), tensor.info().type, tensor.info().shape};
    if (const std::optional<Pieces> pieces = pieces_of(info, text, block_rows)) {
      int64_t offset = 0;
      for (const std::string& piece : pieces->names) {
        add(tensor.part(piece, pieces->shape, {dense_strides(pieces->shape), offset}));
        offset += c10::multiply_integers(pieces->shape);
      }
    } else if (name == "lm_head.weight" && head_is_table) {
      add(aliased(tensor, config.has("text_config") ? "model.language_model.embed_tokens.weight"
                                                    : "model.embed_tokens.weight"));
    } else {
      add(info.name == name ? std::move(tensor) : aliased(tensor, info.name));
    }
  }
  return published;
}

Restacked restacked(const std::vector<TensorInfo>& tensors) {
  static const std::regex kPiece(R"((model\..*\.block_sparse_moe\.)experts\.(\d+)\.(gate|up|down)_proj\.weight)");
  Restacked result;
  std::map<std::string, size_t> places;  // of the stacks among the tensors
  for (const TensorInfo& tensor : tensors) {
    std::smatch match;
    if (tensor.name.find(".block_sparse_moe.") == std::string::npos || !std::regex_match(tensor.name, match, kPiece)) {
      result.tensors.push_back(tensor);
      continue;
    }
    const int64_t parts = match[3] == "down" ? 1 : 2;
    const std::string name = match.str(1) + (parts == 1 ? "output_linear.weight" : "input_linear.weight");
    const auto [place, is_new] = places.emplace(name, result.tensors.size());
    if (is_new) result.tensors.push_back({name, tensor.type, {0, parts * tensor.shape[0], tensor.shape[1]}});
    TensorInfo& stack = result.tensors[place->second];
    const int64_t expert = std::stoll(match[2]);
    stack.shape[0] = std::max(stack.shape[0], expert + 1);
    stack.type = at::promote_types(stack.type, tensor.type);
    stack.tuned |= tensor.tuned;
    result.pieces.push_back({tensor, name, parts * expert + (match[3] == "up" ? 1 : 0)});
  }
  for (Restacked::Piece& piece : result.pieces) {
    piece.info.type = result.tensors[places[piece.stack]].type;
    piece.offset *= piece.info.bytes();
  }
  return result;
}

MappedTensor aliased(const MappedTensor& tensor, const std::string& name) {
  return tensor.part(name, tensor.info().shape, {dense_strides(tensor.info().shape), 0});
}

}  // namespace gloam
