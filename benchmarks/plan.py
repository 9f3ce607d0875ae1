"""Sets the peak memory that `gloam plan` gives beside the one that `gloam train` measures.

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
    "GLM-5.2, LoRA, 2,048 tokens": (SMALL, [2048], "--recompute none"),
    "GLM-5.2, LoRA with experts, 3,072 tokens, bfloat16, partly recomputed": (
        SMALL, [3072], "--target-modules all-linear,experts --dtype bfloat16 --recompute partial"),
    "GLM-5.2, full, chats in two micro-batches": (
        SMALL, CHAT, "--tuner full --micro-batch-tokens 1024 --recompute none"),
    "GLM-5.2, full, tensor and expert parallel": (
        SMALL, CHAT, "--tuner full --nproc 2 --tensor-parallel 2 --expert-parallel 2 --recompute none"),
    "GLM-5.2, full, two replicas, zero 3": (SMALL, CHAT, "--tuner full --nproc 2 --zero 3 --recompute layer"),
    "GLM-5.2, LoRA, context parallel": (SMALL, [3072], "--nproc 2 --context-parallel 2 --recompute none"),
    "GLM-5.3-Flash, LoRA, 2,048 tokens": (FLASH, [2048], "--recompute none"),
    "GLM-5.3-Flash, LoRA, 8,192 tokens, nested recomputation": (FLASH, [8192], "--recompute nested"),
    "SmolLM2, LoRA, chats, two stages": (
        LLAMA, CHAT, "--nproc 2 --pipeline-parallel 2 --micro-batch-tokens 700 --recompute none"),
}
# fmt: on


def compare(work: Path, config: dict[str, object], lengths: list[int], options: str) -> tuple[int, int]:
    write_model(work, config)
    write_data(work, lengths, vocabulary=8192)
    targets = [] if "--tuner full" in options else ["--target-modules", "all-linear"]
    flags = ["--model", str(work / "model"), "--dataset", str(work / "data.jsonl"), *targets, *options.split()]
    flags += ["--batch-size", str(len(lengths)), "--max-steps", "2", "--device", "cpu"]
    planned = json.loads(gloam("plan", "--json", *flags))
    gloam("train", *flags, "--output-dir", work / "run")
    return planned["peak_memory_bytes"], int(read_steps(work / "run")[-1]["peak_memory_bytes"])


def main() -> None:
    print("| run | planned | measured | error |\n| --- | ---: | ---: | ---: |")
    for name, run in RUNS.items():
        if all(word in name for word in sys.argv[1:]):
            with tempfile.TemporaryDirectory() as folder:
                planned, measured = compare(Path(folder), *run)
            row = (
                f"| {name} | {planned / 2**20:,.0f} MiB | {measured / 2**20:,.0f} MiB | {planned / measured - 1:+.0%} |"
            )
            print(row, flush=True)


if __name__ == "__main__":
    main()
