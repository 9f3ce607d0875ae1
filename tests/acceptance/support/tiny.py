"""Tiny random checkpoints, adapters and samples, in the formats that users bring."""

import json
import os
from pathlib import Path

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file

Tensors = dict[str, torch.Tensor]
Sample = dict[str, list[int]]

VOCAB = 256
COMMON = dict(
    vocab_size=VOCAB,
    hidden_size=96,
    intermediate_size=160,
    num_attention_heads=4,
    pad_token_id=None,
    bos_token_id=0,
    eos_token_id=1,
)
MLA = dict(
    num_key_value_heads=4, q_lora_rank=48, kv_lora_rank=32, qk_nope_head_dim=24, qk_rope_head_dim=8, v_head_dim=40
)
MOE = dict(moe_intermediate_size=48, n_routed_experts=8, num_experts_per_tok=2, n_group=1, topk_group=1)
# With few indexer heads the ReLU makes many scores exactly zero, and such ties have no one right answer.
DSA = dict(index_topk=16, index_n_heads=24, index_head_dim=16)
# Every expert and every key is taken, so rounding has no top-k choice to turn.
NO_CHOICE = dict(n_routed_experts=4, num_experts_per_tok=4, index_topk=480)
KDA = dict(linear_num_heads=4, linear_head_dim=16)
GQA = dict(num_hidden_layers=3, num_key_value_heads=2, head_dim=32)
SOFTMAX_MOE = dict(moe_intermediate_size=48, num_experts=8, num_experts_per_tok=2)
DELTA_NET = dict(
    layer_types=["linear_attention", "full_attention", "linear_attention"],
    linear_key_head_dim=16,
    linear_value_head_dim=24,
    linear_num_key_heads=2,
    linear_num_value_heads=4,
)
YARN = dict(
    rope_type="yarn",
    rope_theta=1e4,
    factor=40.0,
    original_max_position_embeddings=4096,
    beta_fast=32.0,
    beta_slow=1.0,
    mscale=1.0,
    mscale_all_dim=1.0,
)

FAMILIES = {
    "glm_moe_dsa": COMMON
    | MLA
    | MOE
    | DSA
    | dict(num_hidden_layers=5, first_k_dense_replace=1, index_topk_pattern="FFSSF"),
    "glm5_next": COMMON
    | MLA
    | MOE
    | DSA
    | KDA
    | dict(
        num_hidden_layers=4,
        qk_rope_head_dim=0,
        index_kpool=4,
        swiglu_limit=2.0,
        layer_types=["linear_attention", "deepseek_sparse_attention"] * 2,
        mlp_layer_types=["dense"] + ["sparse"] * 3,
    ),
    "deepseek_v32": COMMON
    | MLA
    | MOE
    | DSA
    | dict(num_hidden_layers=3, first_k_dense_replace=1, n_group=4, topk_group=2, rope_parameters=YARN),
    "deepseek_v3": COMMON | MLA | MOE | dict(num_hidden_layers=3, first_k_dense_replace=1, q_lora_rank=None),
    "glm4_moe_lite": COMMON | MLA | MOE | dict(num_hidden_layers=3),
    "llama": COMMON | dict(num_hidden_layers=2, num_key_value_heads=2, tie_word_embeddings=True),
    "glm4_moe": COMMON
    | GQA
    | MOE
    | dict(attention_bias=True, use_qk_norm=True, routed_scaling_factor=2.5, num_mtp_layers=0),
    "qwen2": COMMON | dict(num_hidden_layers=2, num_key_value_heads=2),
    "qwen3": COMMON | GQA | dict(tie_word_embeddings=True),
    "qwen3_moe": COMMON | GQA | SOFTMAX_MOE | dict(norm_topk_prob=True, mlp_only_layers=[1]),
    "qwen3_5_text": COMMON | GQA | DELTA_NET,
    "qwen3_5_moe_text": COMMON | GQA | DELTA_NET | SOFTMAX_MOE | dict(shared_expert_intermediate_size=64),
    "granitemoehybrid": COMMON
    | dict(
        num_hidden_layers=3,
        layer_types=["mamba", "attention", "mamba"],
        num_key_value_heads=2,
        num_local_experts=0,
        num_experts_per_tok=0,
        shared_intermediate_size=160,
        mamba_n_heads=8,
        mamba_d_state=16,
        mamba_chunk_size=32,
        position_embedding_type="nope",
        embedding_multiplier=2.0,
        logits_scaling=3.0,
        residual_multiplier=0.5,
        attention_multiplier=0.2,
    ),
}
VISION = dict(depth=1, hidden_size=32, num_heads=2, intermediate_size=32, projection_intermediate_size=32)
# For each multimodal model type, the family of its text and the config of its tower.
TOWERS = {
    "glm5_next": ("glm5_next", VISION),
    "qwen3_5": ("qwen3_5_text", VISION),
    "qwen3_5_moe": ("qwen3_5_moe_text", VISION),
    "kimi_k25": ("deepseek_v3", dict(num_hidden_layers=1, hidden_size=32, num_attention_heads=2, intermediate_size=32)),
}

# ACCEPTANCE_VARIANT names a JSON file with another "seed", other sample "lengths" and per-family overrides.
VARIANT = json.loads(Path(os.environ["ACCEPTANCE_VARIANT"]).read_text()) if "ACCEPTANCE_VARIANT" in os.environ else {}
SEED = VARIANT.get("seed", 0)
LENGTHS = VARIANT.get("lengths", [131, 7, 40, 22])


def model_class(family: str) -> type:
    return transformers.AutoModelForImageTextToText if family in TOWERS else transformers.AutoModelForCausalLM


def make_config(family: str, fields: dict) -> transformers.PreTrainedConfig:
    if family in TOWERS:
        vision = TOWERS[family][1] | dict(out_hidden_size=fields["hidden_size"])
        kimi = dict(tie_word_embeddings=False, projection_hidden_size=32) if family == "kimi_k25" else {}
        return transformers.AutoConfig.for_model(family, text_config=fields, vision_config=vision, **kimi)
    return transformers.AutoConfig.for_model(family, **fields)


def write_model(family: str, folder: Path, **overrides) -> Path:
    """A checkpoint in which no tensor has a neutral value, so that none can be ignored unnoticed."""
    torch.manual_seed(SEED)
    text = TOWERS[family][0] if family in TOWERS else family
    config = make_config(family, FAMILIES[text] | VARIANT.get(text, {}) | overrides)
    model = model_class(family).from_config(config)
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if tensor.ndim == 1:
                tensor += torch.randn_like(tensor) * 0.2
            elif tensor.numel():
                tensor.normal_(std=0.5 if "embed_tokens" in name else tensor.shape[-1] ** -0.5)
    model.save_pretrained(folder)
    return folder


def read_weights(folder: Path) -> Tensors:
    files = sorted(folder.glob("*.safetensors"))
    assert files, f"no safetensors file in {folder}"
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def write_weights(folder: Path, weights: Tensors, config: dict) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    return folder


def write_variant(
    source: Path, folder: Path, weights: Tensors | None = None, without: tuple[str, ...] = (), **keys
) -> Path:
    """The source with these tensors and config keys added or replaced, and `without` those."""
    tensors, config = read_weights(source) | (weights or {}), read_config(source)
    kept = [{name: value for name, value in table.items() if name not in without} for table in (tensors, config)]
    return write_weights(folder, kept[0], kept[1] | keys)


def read_config(folder: Path) -> dict:
    return json.loads((folder / "config.json").read_text())


def text_config(folder: Path) -> dict:
    config = read_config(folder)
    return config.get("text_config", config)


def dequantize(weights: Tensors, block: int = 128) -> Tensors:
    plain = {name: tensor for name, tensor in weights.items() if not name.endswith("_scale_inv")}
    for name, tensor in plain.items():
        if (scales := weights.get(name + "_scale_inv")) is not None:
            rows, columns = (torch.arange(size) // block for size in tensor.shape)
            plain[name] = tensor.float() * scales[rows][:, columns]
    return plain


def write_fp8(source: Path, folder: Path, block: int = 128) -> Path:
    """The source's projections as FP8 blocks. Edge blocks are ragged, as in the published checkpoints."""
    weights = read_weights(source)
    for name in [n for n, t in weights.items() if t.ndim == 2 and "_proj" in n and "weights_proj" not in n]:
        tensor = weights[name]
        peaks = torch.nn.functional.max_pool2d(tensor.abs()[None], block, ceil_mode=True)[0]
        scales = peaks / 448 * (1 + 3 * torch.rand_like(peaks))  # The scales are unequal, so that a wrong block shows.
        rows, columns = (torch.arange(size) // block for size in tensor.shape)
        weights[name] = (tensor / scales[rows][:, columns]).to(torch.float8_e4m3fn)
        weights[name + "_scale_inv"] = scales
    scheme = dict(quant_method="fp8", fmt="e4m3", activation_scheme="dynamic", weight_block_size=[block, block])
    return write_weights(folder, weights, read_config(source) | {"quantization_config": scheme})


def as_published(source: Path, folder: Path, precision: str) -> Path:
    if precision == "fp8":
        return write_fp8(as_published(source, folder / "plain", "bfloat16"), folder / "fp8")
    weights = {
        name: tensor if "correction_bias" in name else tensor.to(getattr(torch, precision))
        for name, tensor in read_weights(source).items()
    }
    return write_weights(folder, weights, read_config(source) | {"dtype": precision})


RANK, ALPHA = 4, 12
ADAPTED = (
    "q_proj",
    "k_proj",
    "v_proj",
    "o_proj",
    "q_a_proj",
    "q_b_proj",
    "kv_a_proj_with_mqa",
    "kv_b_proj",
    "shared_experts.up_proj",
    "shared_experts.down_proj",
)


def write_adapter(model: torch.nn.Module, folder: Path, targets: tuple[str, ...] = ADAPTED) -> Path:
    """A PEFT adapter on those of the targets that the model has, with A and B both non-zero."""
    torch.manual_seed(SEED + 1)
    weights: Tensors = {}
    matched = set()
    for name, module in model.named_modules():
        if found := {target for target in targets if name.endswith("." + target)}:
            matched |= found
            weights[f"base_model.model.{name}.lora_A.weight"] = torch.randn(RANK, module.in_features) * 0.1
            weights[f"base_model.model.{name}.lora_B.weight"] = torch.randn(module.out_features, RANK) * 0.1
    folder.mkdir(parents=True)
    save_file(weights, folder / "adapter_model.safetensors", metadata={"format": "pt"})
    config = dict(
        peft_type="LORA",
        task_type="CAUSAL_LM",
        r=RANK,
        lora_alpha=ALPHA,
        lora_dropout=0.0,
        bias="none",
        target_modules=sorted(matched),
    )
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=1))
    return folder


def write_peft_adapter(model: torch.nn.Module, folder: Path, **settings) -> Path:
    """An adapter that PEFT itself made and saved, with B non-zero wherever a gradient could have reached it."""
    torch.manual_seed(SEED + 2)
    config = peft.LoraConfig(**dict(task_type="CAUSAL_LM", r=RANK, lora_alpha=ALPHA) | settings)
    adapted = peft.get_peft_model(model, config)
    for name, factor in adapted.named_parameters():
        if ".lora_B." in name and ".indexer." not in name:
            torch.nn.init.normal_(factor, std=0.1)
    adapted.save_pretrained(folder)
    return folder


def make_samples(attempt: int, longest: int = 1024, lengths: list[int] = LENGTHS) -> list[Sample]:
    """Samples of very unequal length whose first third carries no loss."""
    random = torch.Generator().manual_seed(SEED * 1000 + attempt)
    samples = []
    for length in (min(length, longest) for length in lengths):
        ids = torch.randint(2, VOCAB, (length,), generator=random).tolist()
        samples.append({"input_ids": ids, "labels": [-100] * (length // 3) + ids[length // 3 :]})
    return samples


def write_dataset(samples: list[dict], file: Path) -> Path:
    file.write_text("".join(json.dumps(sample) + "\n" for sample in samples))
    return file
