"""What narrow types cost on a CPU, and a run on an FP8 model that is larger than memory.

    python benchmarks/precision.py step            times a LoRA step in float32, in bfloat16 and on an FP8 base
    python benchmarks/precision.py large MODEL     watches the memory of LoRA steps on 1,024 tokens, and then holds a
                                                   step on 4,096 to the reference kernels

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

from jobs import SMALL, UPDATE_TOLERANCE, command, gloam, read_steps, train, update_error, write_data, write_model

ATTENTION = "--target-modules q_a_proj,q_b_proj,kv_a_proj_with_mqa,kv_b_proj,o_proj --lora-rank 16 --batch-size 1"
FORMS = {
    "float32": ("model", "float32"),
    "FP8 base": ("fp8", "float32"),
    "bfloat16": ("bfloat16", "bfloat16"),
    "bfloat16, FP8 base": ("fp8", "bfloat16"),
}


def step(work: Path, rounds: int) -> None:
    """The forms take turns, so that the machine's drift falls on all alike."""
    write_model(work, SMALL)
    write_data(work, [2048], vocabulary=8192)
    for saved in ("fp8", "bfloat16"):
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


def vocabulary_of(model: Path) -> int:
    return int(json.loads((model / "config.json").read_text())["vocab_size"])


def take_steps(work: Path, model: Path) -> None:
    write_data(work, [1024], vocabulary_of(model))
    paths = ["--model", model, "--dataset", work / "data.jsonl", "--output-dir", work / "run"]
    words = command("train", *paths, "--batch-size", 1, "--max-steps", 2)
    start = time.perf_counter()
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as process, ThreadPoolExecutor(1) as pool:
        peak = pool.submit(peak_anonymous_bytes, process)
        for line in process.stderr or ():
            print(f"{time.perf_counter() - start:6.1f} s  {line}", end="", flush=True)
    if process.returncode != 0:
        raise SystemExit(process.returncode)
    for row in read_steps(work / "run"):
        print(f"step {row['step']}: {row['step_seconds']:.0f} s, gradient norm {row['grad_norm']:.3f}")
    print(f"peak of anonymous memory: {peak.result() / 2**30:.2f} GiB")


def match_reference(work: Path, model: Path) -> None:
    """From the adapter that `take_steps` left, whose factors are all nonzero. SGD shows the gradients as they are."""
    write_data(work, [4096], vocabulary_of(model))
    start = work / "run/final"
    options = f"--adapter {start} --batch-size 1 --max-length 4096 --max-steps 1 --optimizer sgd --learning-rate 1"
    for kernels in ("fast", "reference"):
        [row] = train(work, kernels, f"{options} --max-grad-norm 0 --kernels {kernels}", model)
        print(
            f"{kernels}: {row['step_seconds']:.0f} s, loss {row['loss']:.6f}, norm {row['grad_norm']:.6f}", flush=True
        )
    error = update_error(start, work / "fast/final", work / "reference/final")
    print(f"the worst factor's gradient is off by {error:.1e}")
    if not error <= UPDATE_TOLERANCE:
        raise SystemExit("the kernels do not match their twins")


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
            take_steps(Path(folder), options.model.resolve())
            match_reference(Path(folder), options.model.resolve())


if __name__ == "__main__":
    main()
