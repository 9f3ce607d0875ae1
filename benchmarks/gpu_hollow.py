"""Checkpoints at full width that take no room: a true header, and then a hole in the file, which reads as zeros."""

import json
import math
from pathlib import Path

from gpu_shapes import Config, Shape, parameter_shapes
from gpu_workloads import Model

WEIGHTS_FILE = "model.safetensors"
FP8 = "F8_E4M3"
ELEMENT_BYTES = {FP8: 1, "BF16": 2, "F32": 4}
BLOCK = 128  # a square of so many rows and columns shares one FP8 scale
FLOAT32_BESIDE_FP8 = (".A_log", ".dt_bias", "_attn_base", "_attn_scale", "_ffn_base", "_ffn_scale")


def is_fp8(model: Model, name: str, shapes: dict[str, Shape]) -> bool:
    """In the family's published FP8 checkpoints, as src/formats/fp8_form.cpp has them."""
    if len(shapes[name]) != 2 or ".layers." not in name or not name.endswith(".weight"):
        return False
    parent, module, _ = name.rsplit(".", 2)
    if model.config["model_type"] != "glm5_next":
        return module not in ("gate", "weights_proj")
    in_latent_attention = f"{parent}.kv_b_proj.weight" in shapes
    return module in ("gate_proj", "up_proj", "down_proj") or (in_latent_attention and module != "kv_b_proj")


def tensor_shapes(model: Model) -> dict[str, tuple[str, Shape]]:
    """The type, as safetensors names it, and the shape of each tensor that `gloam init` writes for the model."""
    shapes = parameter_shapes(model.config)
    quantized = model.stored_as == "fp8"
    tensors = {}
    for name, shape in shapes.items():
        if quantized and is_fp8(model, name, shapes):
            tensors[name] = (FP8, shape)
            tensors[f"{name}_scale_inv"] = ("F32", tuple(math.ceil(size / BLOCK) for size in shape))
        elif name.endswith(".e_score_correction_bias") or (quantized and name.endswith(FLOAT32_BESIDE_FP8)):
            tensors[name] = ("F32", shape)
        else:
            tensors[name] = ("BF16", shape)
    return tensors


def saved_config(model: Model) -> Config:
    config = model.config | dict(dtype="bfloat16")
    if model.stored_as != "fp8":
        return config
    shapes = parameter_shapes(config)
    modules = [name.removesuffix(".weight") for name in shapes if not is_fp8(model, name, shapes)]
    # Servers also look for a module under its name without the language model's prefix.
    names = [name for module in modules for name in (module, module.replace(".language_model.", "."))]
    scheme = dict(activation_scheme="dynamic", fmt="e4m3", quant_method="fp8", weight_block_size=[BLOCK, BLOCK])
    return config | dict(quantization_config=scheme | dict(modules_to_not_convert=list(dict.fromkeys(names))))


def write_hollow_model(model: Model, folder: Path) -> dict[str, int]:
    """Returns where each tensor starts in the file of weights."""
    entries, starts, end = {}, {}, 0
    for name, (dtype, shape) in tensor_shapes(model).items():
        starts[name] = end
        end += ELEMENT_BYTES[dtype] * math.prod(shape)
        entries[name] = dict(dtype=dtype, shape=shape, data_offsets=[starts[name], end])
    header = json.dumps({"__metadata__": {"format": "pt"}, **entries}).encode()
    header += b" " * (-(8 + len(header)) % 64)  # the data then starts on a cache line
    data_start = 8 + len(header)

    folder.mkdir(parents=True, exist_ok=True)
    with (folder / WEIGHTS_FILE).open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(data_start + end)
    (folder / "config.json").write_text(json.dumps(saved_config(model), indent=2))
    return {name: data_start + start for name, start in starts.items()}
