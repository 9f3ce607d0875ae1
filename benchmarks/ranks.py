"""What ranks buy: memory under context parallel, and speed under data parallel.

    python benchmarks/ranks.py context    checks a long packed step against one rank, and prints peak memory
    python benchmarks/ranks.py scaling    times two ranks against two separate runs; use a quiet machine

The command under test is $GLOAM, or else `gloam`.
"""

import argparse
import json
import os
import random
import shlex
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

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

LOSS_TOLERANCE = 1e-5
UPDATE_TOLERANCE = 2e-3  # as in the tests; rounding may turn a few of the many near ties


def gloam(*words: object) -> None:
    command = [*shlex.split(os.environ.get("GLOAM", "gloam")), *map(str, words)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise SystemExit(f"{shlex.join(command)}\n{result.stderr}")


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


def train(work: Path, name: str, options: str) -> list[Step]:
    paths = ["--model", work / "model", "--dataset", work / "data.jsonl", "--output-dir", work / name]
    gloam("train", *paths, *f"--overwrite --tuner full --no-shuffle --recompute none {options}".split())
    return [json.loads(line) for line in (work / name / "metrics.jsonl").read_text().splitlines()]


def update_error(start: Path, found: Path, right: Path) -> float:
    """Of the worst tensor, relative to its update."""
    before, ours, truth = (load_file(folder / "model.safetensors") for folder in (start, found, right))
    differing = [name for name in before if not ours[name].equal(truth[name])]
    errors = [(ours[name] - truth[name]).norm() / (truth[name] - before[name]).norm() for name in differing]
    return max(map(float, errors), default=0.0)


def context(work: Path, longest: int) -> None:
    write_model(work, NARROW)
    print("Peak memory of the largest rank, and how far 4 ranks are from 1\n")
    print("| longest sample | 1 rank | 2 ranks | 4 ranks | loss | worst update |\n" + "| ---: " * 6 + "|")
    for length in (longest // 8, longest // 4, longest // 2, longest):
        lengths = [301, length, 3, 1000]
        write_data(work, lengths, vocabulary=256)
        step = f"--max-steps 1 --batch-size {len(lengths)} --max-length {max(lengths)}"
        step += f" --micro-batch-tokens {sum(lengths)} --optimizer sgd --learning-rate 10 --max-grad-norm 0"
        runs = {n: train(work, f"cp{n}", f"{step} --nproc {n} --context-parallel {n}")[0] for n in (1, 2, 4)}
        loss = abs(runs[4]["loss"] / runs[1]["loss"] - 1)
        update = update_error(work / "model", work / "cp4/final", work / "cp1/final")
        peaks = " | ".join(f"{run['peak_memory_bytes'] / 2**20:.0f} MiB" for run in runs.values())
        print(f"| {length:,} | {peaks} | {loss:.0e} | {update:.0e} |", flush=True)
        if not (loss <= LOSS_TOLERANCE and update <= UPDATE_TOLERANCE):
            raise SystemExit("4 context-parallel ranks do not equal one rank")


def scaling(work: Path, layers: int, steps: int) -> None:
    write_model(work, SMALL | dict(num_hidden_layers=layers, index_topk_pattern="F".ljust(layers, "S")))
    write_data(work, CHAT * 2, vocabulary=8192)

    def seconds(name: str, ranks: int) -> float:
        """For a step in which each rank has one CHAT. The first step, which allocates everything, is left out."""
        options = f"--threads 1 --max-steps {steps + 1} --nproc {ranks} --batch-size {len(CHAT) * ranks}"
        return median(step["step_seconds"] for step in train(work, name, options)[1:])

    with ThreadPoolExecutor(2) as pool:
        separate = list(pool.map(seconds, ["first", "second"], [1, 1]))
    together = seconds("both", 2)
    separate_rate = sum(sum(CHAT) / time for time in separate)
    together_rate = 2 * sum(CHAT) / together
    print(f"two separate runs: {separate[0]:.2f} and {separate[1]:.2f} s a step, {separate_rate:.0f} tokens/s")
    print(f"two ranks: {together:.2f} s a step, {together_rate:.0f} tokens/s")
    print(f"ratio: {together_rate / separate_rate:.0%} (the goal is 85%)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("context").add_argument("--length", type=int, default=131072, help="of the longest sample")
    timing = commands.add_parser("scaling")
    timing.add_argument("--layers", type=int, default=4)
    timing.add_argument("--steps", type=int, default=3, help="that are timed, after one that is not")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.command == "context":
            context(Path(folder), options.length)
        else:
            scaling(Path(folder), options.layers, options.steps)


if __name__ == "__main__":
    main()
