"""What narrow types cost on a CPU, and a run on a quantised model that is larger than memory.

    python benchmarks/precision.py step            times a LoRA step in float32, in bfloat16 and on quantised bases
    python benchmarks/precision.py large MODEL     watches the memory of LoRA steps on 1,024 tokens, and then verifies a
                                                   step on 4,096 against the reference kernels

The command under test is $GLOAM, or else `gloam`.
"""

import argparse
import json
import re
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from jobs import SMALL, command, gloam, train, write_data, write_model

ATTENTION = "--target-modules q_a_proj,q_b_proj,kv_a_proj_with_mqa,kv_b_proj,o_proj --lora-rank 16 --batch-size 1"
FORMS = {
    "float32": ("model", "float32"),
    "FP8 base": ("fp8", "float32"),
    "NVFP4 experts": ("nvfp4", "float32"),
    "INT4 experts": ("int4", "float32"),
    "bfloat16": ("bfloat16", "bfloat16"),
    "bfloat16, FP8 base": ("fp8", "bfloat16"),
}


def step(work: Path, rounds: int) -> None:
    """The forms take turns, so that the machine's drift falls on all alike."""
    write_model(work, SMALL)
    write_data(work, [2048], vocabulary=8192)
    for saved in ("fp8", "nvfp4", "int4", "bfloat16"):
        gloam("export", "--model", work / "model", "--save-dtype", saved, "--output-dir", work / saved)
    best = dict.fromkeys(FORMS, float("inf"))
    for _ in range(rounds):
        for name, (model, activations) in FORMS.items():
            steps = train(work, "run", f"{ATTENTION} --max-steps 2 --dtype {activations}", model)
            best[name] = min(best[name], steps[1]["step_seconds"])
    for name, seconds in best.items():
        print(f"{name}: {seconds:.2f} s, {seconds / best['float32']:.2f} of float32's")


def peak_anonymous_bytes(process: subprocess.Popen[str]) -> int:
    peak = 0
    while found := re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
        peak = max(peak, 1024 * int(found[1]))
        time.sleep(0.02)
    return peak


def watch(verb: str, work: Path, model: Path, tokens: int, *options: object) -> None:
    """Runs a command on one sample, and shows when each line of its log came."""
    write_data(work, [tokens], json.loads((model / "config.json").read_text())["vocab_size"])
    inputs = ["--model", model, "--dataset", work / "data.jsonl", "--target-modules", "all-linear"]
    words = command(verb, *inputs, "--batch-size", 1, "--max-length", tokens, *options)
    start = time.perf_counter()
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as process, ThreadPoolExecutor(1) as pool:
        peak = pool.submit(peak_anonymous_bytes, process)
        for line in process.stderr or ():
            print(f"{time.perf_counter() - start:6.1f} s  {line}", end="", flush=True)
        gibibytes = peak.result() / 2**30
    print(f"{verb} took {time.perf_counter() - start:.0f} s, and {gibibytes:.2f} GiB of anonymous memory", flush=True)
    if process.returncode != 0:
        raise SystemExit(process.returncode)


def large(work: Path, model: Path) -> None:
    watch("train", work, model, 1024, "--max-steps", 2, "--output-dir", work / "run")
    # Two `train` runs would not do. Each makes its own top-k choices, and a few near ties fall differently.
    watch("verify", work, model, 4096)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("step").add_argument("--rounds", type=int, default=3)
    commands.add_parser("large").add_argument("model", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.command == "step":
            step(Path(folder), options.rounds)
        else:
            large(Path(folder), options.model.resolve())


if __name__ == "__main__":
    main()
