"""The models, data and runs that the benchmarks share. The command under test is $GLOAM, or else `gloam`."""

import json
import os
import random
import shlex
import subprocess
from pathlib import Path

from safetensors.torch import load_file

Step = dict[str, float]

GLM = dict(model_type="glm_moe_dsa", dtype="float32", rms_norm_eps=1e-5, first_k_dense_replace=1, n_shared_experts=1)
GLM_ROPE = dict(max_position_embeddings=202752, rope_parameters=dict(rope_type="default", rope_theta=1e6))
# fmt: off
NARROW = GLM | GLM_ROPE | dict(
    vocab_size=256, hidden_size=32, intermediate_size=64, num_hidden_layers=2, initializer_range=0.15,
    num_attention_heads=2, num_key_value_heads=2, q_lora_rank=16, kv_lora_rank=16,
    qk_nope_head_dim=8, qk_rope_head_dim=8, v_head_dim=16,
    index_topk=32, index_n_heads=2, index_head_dim=8, index_topk_pattern="FS",
    moe_intermediate_size=16, n_routed_experts=4, num_experts_per_tok=2)
# GLM-5's head sizes and proportions, in a model that fits two cores.
SMALL = GLM | GLM_ROPE | dict(
    vocab_size=8192, hidden_size=1024, intermediate_size=2048, num_hidden_layers=4,
    num_attention_heads=16, num_key_value_heads=16, q_lora_rank=384, kv_lora_rank=512,
    qk_nope_head_dim=192, qk_rope_head_dim=64, v_head_dim=256,
    index_topk=512, index_n_heads=16, index_head_dim=128, index_topk_pattern="FSSS",
    moe_intermediate_size=384, n_routed_experts=32, num_experts_per_tok=4)
# fmt: on
CHAT = [700, 90, 410, 55, 230, 140, 300, 123]

UPDATE_TOLERANCE = 2e-3  # as in the tests; rounding may turn a few of the many near ties


def command(*words: object) -> list[str]:
    return [*shlex.split(os.environ.get("GLOAM", "gloam")), *map(str, words)]


def gloam(*words: object) -> str:
    result = subprocess.run(command(*words), capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise SystemExit(f"{shlex.join(result.args)}\n{result.stdout}{result.stderr}")
    return result.stdout


def write_model(work: Path, config: dict[str, object]) -> None:
    (work / "config.json").write_text(json.dumps(config))
    gloam("init", "--config", work / "config.json", "--output-dir", work / "model")


def write_data(work: Path, lengths: list[int], vocabulary: int) -> None:
    """Random tokens, of which the first third of each sample carries no loss."""
    draw = random.Random(0)
    with (work / "data.jsonl").open("w") as file:
        for length in lengths:
            ids = draw.choices(range(vocabulary), k=length)
            print(json.dumps({"input_ids": ids, "labels": [-100] * (length // 3) + ids[length // 3 :]}), file=file)


def read_steps(output: Path) -> list[Step]:
    return [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]


def train(work: Path, name: str, options: str, model: str | Path = "model") -> list[Step]:
    paths = ["--model", work / model, "--dataset", work / "data.jsonl", "--output-dir", work / name]
    gloam("train", *paths, "--overwrite", "--no-shuffle", *options.split())
    return read_steps(work / name)


def update_error(start: Path, found: Path, right: Path) -> float:
    """Of the worst tensor, relative to its update. Each folder has one file of weights."""
    before, ours, truth = (load_file(next(folder.glob("*.safetensors"))) for folder in (start, found, right))
    differing = [name for name in before if not ours[name].equal(truth[name])]
    errors = [(ours[name] - truth[name]).norm() / (truth[name] - before[name]).norm() for name in differing]
    return max(map(float, errors), default=0.0)
