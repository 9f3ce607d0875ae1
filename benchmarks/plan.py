"""Sets the peak memory and the time of a step that `gloam plan` gives beside those that `gloam train` measures.

    python benchmarks/plan.py [WORD]

WORD keeps only the runs whose name contains it. The command under test is $GLOAM, or else `gloam`.
"""

import json
import sys
import tempfile
from pathlib import Path

from jobs import CHAT, SMALL, gloam, read_steps, write_data, write_model

FLASH = dict(
    model_type="glm5_next",
    text_config={key: value for key, value in SMALL.items() if key not in ("index_topk_pattern", "rope_parameters")}
    | dict(qk_nope_head_dim=256, qk_rope_head_dim=0, linear_num_heads=16, linear_head_dim=128, index_kpool=4),
)
# fmt: off
LLAMA = dict(
    model_type="llama", dtype="bfloat16", vocab_size=49152, hidden_size=576, intermediate_size=1536,
    num_hidden_layers=30, num_attention_heads=9, num_key_value_heads=3, tie_word_embeddings=True, rms_norm_eps=1e-5)
RUNS = {
    "sparse, LoRA, 2,048 tokens": (SMALL, [2048], "--recompute none"),
    "sparse, LoRA with experts, 3,072 tokens, bfloat16, partly recomputed": (
        SMALL, [3072], "--target-modules all-linear,experts --dtype bfloat16 --recompute partial"),
    "sparse, full, chats in two micro-batches": (
        SMALL, CHAT, "--tuner full --micro-batch-tokens 1024 --recompute none"),
    "sparse, full, tensor and expert parallel": (
        SMALL, CHAT, "--tuner full --nproc 2 --tensor-parallel 2 --expert-parallel 2 --recompute none"),
    "sparse, full, two replicas, zero 3": (SMALL, CHAT, "--tuner full --nproc 2 --zero 3 --recompute layer"),
    "sparse, LoRA, context parallel": (SMALL, [3072], "--nproc 2 --context-parallel 2 --recompute none"),
    "hybrid, LoRA, 2,048 tokens": (FLASH, [2048], "--recompute none"),
    "hybrid, LoRA, 8,192 tokens, nested recomputation": (FLASH, [8192], "--recompute nested"),
    "Llama, LoRA, chats, two stages": (
        LLAMA, CHAT, "--nproc 2 --pipeline-parallel 2 --micro-batch-tokens 700 --recompute none"),
}
# fmt: on


def compare(work: Path, config: dict[str, object], lengths: list[int], options: str) -> str:
    write_model(work, config)
    write_data(work, lengths, vocabulary=8192)
    targets = [] if "--tuner full" in options else ["--target-modules", "all-linear"]
    flags = ["--model", str(work / "model"), "--dataset", str(work / "data.jsonl"), *targets, *options.split()]
    flags += ["--batch-size", str(len(lengths)), "--max-steps", "3", "--device", "cpu"]
    planned = json.loads(gloam("plan", "--json", *flags))
    gloam("train", *flags, "--output-dir", work / "run")
    steps = read_steps(work / "run")
    peak, seconds = steps[-1]["peak_memory_bytes"], min(step["step_seconds"] for step in steps[1:])
    memory_error, time_error = planned["peak_memory_bytes"] / peak - 1, planned["step_seconds"] / seconds - 1
    return f"{peak / 2**20:,.0f} MiB | {memory_error:+.0%} | {seconds:.1f} s | {time_error:+.0%}"


def main() -> None:
    print("| run | memory | the plan's error | step | the plan's error |\n| --- | ---: | ---: | ---: | ---: |")
    for name, run in RUNS.items():
        if all(word in name for word in sys.argv[1:]):
            with tempfile.TemporaryDirectory() as folder:
                print(f"| {name} | {compare(Path(folder), *run)} |", flush=True)


if __name__ == "__main__":
    main()
