"""How a step's time and memory grow with the length, and what IndexShare saves.

    python benchmarks/growth.py

The command under test is $GLOAM, or else `gloam`. Use a quiet machine.
"""

import json
import tempfile
from pathlib import Path

from jobs import SMALL, train, write_data, write_model

# GLM-5's layers, narrow enough for 128k tokens on two cores.
# fmt: off
SLIM = SMALL | dict(
    vocab_size=1024, hidden_size=128, intermediate_size=256, num_attention_heads=8, num_key_value_heads=8,
    q_lora_rank=48, kv_lora_rank=64, qk_nope_head_dim=24, qk_rope_head_dim=16, v_head_dim=32,
    index_topk=64, index_n_heads=4, index_head_dim=32, index_topk_pattern="FFFF",
    moe_intermediate_size=48, n_routed_experts=8, num_experts_per_tok=2)
# fmt: on
RUNS = [(2048, "FSSS"), (8192, "FSSS"), (32768, "FSSS"), (131072, "FSSS"), (32768, "FFFF")]


def scope_seconds(trace: Path, name: str) -> float:
    return 1e-6 * sum(event["dur"] for event in json.loads(trace.read_text())["traceEvents"] if event["name"] == name)


def measure(work: Path, length: int, pattern: str) -> str:
    """The step that counts is the second, for which the memory has been touched."""
    write_data(work, [length], vocabulary=1024)
    options = f"--batch-size 1 --max-length {length} --max-steps 2 --recompute none --profile 2"
    step = train(work, "run", f"{options} --target-modules all-linear --index-pattern {pattern}")[1]
    total = 1e6 * step["step_seconds"] / length
    indexer = 1e6 * scope_seconds(work / "run/profile/step-2.rank-0.json", "indexer") / length
    times = f"{total:.0f} | {indexer:.0f} | {total - indexer:.0f}"
    return f"| {length:,} | `{pattern}` | {times} | {step['peak_memory_bytes'] / 2**20:,.0f} MiB |"


def main() -> None:
    print("| tokens | pattern | µs a token | in indexers | elsewhere | peak memory |\n" + "| ---: " * 6 + "|")
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder), SLIM)
        for length, pattern in RUNS:
            print(measure(Path(folder), length, pattern), flush=True)


if __name__ == "__main__":
    main()
