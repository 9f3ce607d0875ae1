"""Training steps that fit one 80 GB card, and the arithmetic that each of them needs.

Each model is a few layers of a published one, at its true widths. Its vocabulary is cut in the same proportion as its
depth, which leaves the head the share of a step that it has in the whole model.
"""

import copy
import json
import math
import random
from dataclasses import dataclass, replace
from pathlib import Path

from gpu_shapes import Config, parameter_shapes, text_part


@dataclass(frozen=True)
class Model:
    name: str
    config: Config
    stored_as: str  # a value of --save-dtype
    published_layers: int

    @property
    def text(self) -> Config:
        return text_part(self.config)

    def with_text(self, **changes: object) -> "Model":
        config = copy.deepcopy(self.config)
        text_part(config).update(changes)
        return replace(self, config=config)


@dataclass(frozen=True)
class Workload:
    model: Model
    lengths: tuple[int, ...]  # of the samples of one step
    targets: tuple[str, ...]  # of LoRA; with none, all weights are trained
    has_peer: bool
    card_options: str = ""  # what it needs to fit 80 GB

    @property
    def tokens(self) -> int:
        return sum(self.lengths)


# fmt: off
DECODER: Config = dict(
    dtype="bfloat16", hidden_act="silu", rms_norm_eps=1e-5, attention_bias=False, tie_word_embeddings=False,
    bos_token_id=0, eos_token_id=1, pad_token_id=None, num_nextn_predict_layers=0)
GLM: Config = DECODER | dict(
    kv_lora_rank=512, v_head_dim=256, first_k_dense_replace=0, n_shared_experts=1,
    topk_method="noaux_tc", n_group=1, topk_group=1, norm_topk_prob=True)
GLM_5: Config = GLM | dict(
    max_position_embeddings=2**20, intermediate_size=12288, num_attention_heads=64, num_key_value_heads=64,
    index_topk=2048, index_n_heads=32, index_head_dim=128, indexer_rope_interleave=True,
    moe_intermediate_size=2048, num_experts_per_tok=8, routed_scaling_factor=2.5, scoring_func="sigmoid",
    moe_router_dtype="float32")

GLM_5_2: Config = GLM_5 | dict(
    model_type="glm_moe_dsa", architectures=["GlmMoeDsaForCausalLM"],
    num_hidden_layers=2, vocab_size=4096, hidden_size=6144, n_routed_experts=256,
    q_lora_rank=2048, qk_nope_head_dim=192, qk_rope_head_dim=64,
    rope_interleave=True, rope_parameters=dict(rope_type="default", rope_theta=8e6),
    mlp_layer_types=["sparse"] * 2, indexer_types=["full", "shared"], index_topk_pattern="FS")
GLM_5_3_FLASH: Config = dict(
    model_type="glm5_next", architectures=["Glm5NextForConditionalGeneration"], tie_word_embeddings=False,
    text_config=GLM_5 | dict(
        model_type="glm5_next_text",
        num_hidden_layers=4, vocab_size=13824, hidden_size=4096, n_routed_experts=288, swiglu_limit=10.0,
        q_lora_rank=1536, qk_nope_head_dim=256, qk_rope_head_dim=0, mla_use_nope=True,
        index_kpool=4, index_kpool_compress=True, index_kpool_always_select_tail=True,
        mhc=True, hc_mult=4, hc_sinkhorn_iters=20, hc_eps=1e-6,
        layer_types=["linear_attention"] * 3 + ["deepseek_sparse_attention"],
        mlp_layer_types=["sparse"] * 4, indexer_types=["full"] * 4,
        linear_attn_config=dict(
            num_heads=64, head_dim=128, short_conv_kernel_size=4, gate_lower_bound=-5.0,
            kda_layers=[0, 1, 2], full_attn_layers=[3])),
    # No step runs the tower, but transformers builds it.
    vision_config=dict(
        model_type="glm5_next_vision", depth=1, hidden_size=1024, num_heads=16, intermediate_size=4096,
        projection_intermediate_size=10240, out_hidden_size=4096, image_size=448, patch_size=14))
GLM_4_7_FLASH: Config = GLM | dict(
    model_type="glm4_moe_lite", architectures=["Glm4MoeLiteForCausalLM"],
    num_hidden_layers=8, vocab_size=26368, hidden_size=2048, intermediate_size=10240,
    num_attention_heads=20, num_key_value_heads=20, q_lora_rank=768, qk_nope_head_dim=192, qk_rope_head_dim=64,
    max_position_embeddings=202752, rope_theta=1e6,
    n_routed_experts=64, moe_intermediate_size=1536, num_experts_per_tok=4, routed_scaling_factor=1.8)
LLAMA_8B: Config = DECODER | dict(
    model_type="llama", architectures=["LlamaForCausalLM"],
    num_hidden_layers=8, vocab_size=32000, hidden_size=4096, intermediate_size=14336,
    num_attention_heads=32, num_key_value_heads=8, max_position_embeddings=2**17, rope_theta=5e5)
# fmt: on

MODELS = {
    model.name: model
    for model in (
        Model("glm52", GLM_5_2, "fp8", published_layers=78),
        Model("flash", GLM_5_3_FLASH, "fp8", published_layers=45),
        Model("glm47", GLM_4_7_FLASH, "bfloat16", published_layers=47),
        Model("llama", LLAMA_8B, "bfloat16", published_layers=32),
    )
}

QKV = ("q_proj", "k_proj", "v_proj")
LATENT = ("o_proj", "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj")
CONVERSATIONS = (2800, 360, 1640, 220, 920, 560, 1200, 492)

# Those of one model are neighbours, so that each model is written once. The peer trains LoRA on attention alone, and
# has no room for 32,768 tokens.
WORKLOADS = {
    "llama-4k": Workload(MODELS["llama"], (4096, 4096), (*QKV, "o_proj"), has_peer=True),
    "glm47-4k": Workload(MODELS["glm47"], (4096, 4096), LATENT, has_peer=True),
    "glm47-full": Workload(MODELS["glm47"], (4096, 4096), (), has_peer=False, card_options="--offload optimizer"),
    "glm52-chat": Workload(MODELS["glm52"], CONVERSATIONS * 2, LATENT, has_peer=True),
    "glm52-8k": Workload(MODELS["glm52"], (8192,), LATENT, has_peer=True),
    "glm52-32k": Workload(MODELS["glm52"], (32768,), LATENT, has_peer=False),
    "glm52-experts": Workload(MODELS["glm52"], (8192,), (*LATENT, "experts"), has_peer=False),
    "flash-4k": Workload(MODELS["flash"], (4096, 4096), QKV + LATENT, has_peer=True),
    "flash-32k": Workload(MODELS["flash"], (32768,), QKV + LATENT, has_peer=False),
}


def shrunk_model(model: Model) -> Model:
    """The same layers, narrow enough for a CPU."""
    small = model.with_text(hidden_size=128, intermediate_size=192, vocab_size=256)
    if "n_routed_experts" in small.text:
        small.text.update(num_attention_heads=2, num_key_value_heads=2, q_lora_rank=96)
        small.text.update(n_routed_experts=12, moe_intermediate_size=160)
    if "linear_attn_config" in small.text:
        small.text["linear_attn_config"].update(num_heads=2)
    if tower := small.config.get("vision_config"):
        tower.update(hidden_size=64, intermediate_size=64, projection_intermediate_size=64, out_hidden_size=128)
    return small


def shrunk(workload: Workload) -> Workload:
    return replace(workload, model=shrunk_model(workload.model), lengths=(40, 24))


def prepare_training(workload: Workload, model_folder: Path, work: Path) -> list[str]:
    """Writes one step's samples into `work`, and returns gloam's arguments for training on them into `work`/run.

    They say what to compute, and leave to gloam's defaults how to do it fast. The caller adds --max-steps.
    """
    work.mkdir(parents=True, exist_ok=True)
    dataset, draw = work / "data.jsonl", random.Random(0)
    ordinary_ids = range(2, workload.model.text["vocab_size"])
    with dataset.open("w") as file:
        for length in workload.lengths:
            print(json.dumps({"input_ids": draw.choices(ordinary_ids, k=length)}), file=file)

    paths = ["--model", str(model_folder), "--dataset", str(dataset), "--output-dir", str(work / "run")]
    tuning = f"--target-modules {','.join(workload.targets)}" if workload.targets else "--tuner full"
    batch = f"--batch-size {len(workload.lengths)} --max-length {max(workload.lengths)}"
    return ["train", *paths, *f"--overwrite --dtype bfloat16 --learning-rate 1e-5 {tuning} {batch}".split()]


def causal_pairs(lengths: tuple[int, ...], most_keys: int) -> int:
    """Of a query and a key, if no query takes more than `most_keys`."""
    return sum(math.comb(length + 1, 2) - math.comb(max(length - most_keys, 0) + 1, 2) for length in lengths)


def needed_flops(workload: Workload) -> float:
    """Of the matmuls that a step cannot do without: no recomputation, adapters, or keys that are not selected."""
    text, tokens = workload.model.text, workload.tokens
    shapes = parameter_shapes(workload.model.config)
    uses = 2 if workload.targets else 3  # of a matrix: for the output, the input's gradient, and perhaps its own

    multiplications = 0.0
    for name, shape in shapes.items():
        if len(shape) != 2 or "embed_tokens" in name:
            continue
        rows = tokens * (1 if ".indexer." in name else uses)  # no gradient reaches an indexer
        size = math.prod(shape)
        if ".experts." in name:
            multiplications += rows * size * text["num_experts_per_tok"] / text["n_routed_experts"]
        else:
            multiplications += rows * size

    def layers_with(suffix: str) -> int:
        return sum(name.endswith(suffix) for name in shapes)

    # Mixing tokens costs twice as much backward as forward.
    selected = causal_pairs(workload.lengths, text.get("index_topk", tokens))
    heads, linear_layers = text["num_attention_heads"], layers_with(".A_log")
    head_width = text.get("v_head_dim", text["hidden_size"] // heads)  # of the queries too, in these models
    multiplications += 3 * (text["num_hidden_layers"] - linear_layers) * selected * heads * 2 * head_width
    if linear_layers:  # a token reads its head's state twice, and writes it once
        linear = text["linear_attn_config"]
        multiplications += 3 * linear_layers * tokens * linear["num_heads"] * 3 * linear["head_dim"] ** 2
    if indexers := layers_with(".indexer.wk.weight"):
        scores = (causal_pairs(workload.lengths, tokens) - selected) / text.get("index_kpool", 1)
        multiplications += indexers * scores * text["index_n_heads"] * text["index_head_dim"]
    return 2 * multiplications
