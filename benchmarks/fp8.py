"""What an FP8 base costs, and GLM-5.2-FP8 at full width on one machine.

    python benchmarks/fp8.py step                  times a LoRA step in FP8 against the same in float32
    python benchmarks/fp8.py large FOLDER          start-up, memory and time of LoRA steps on 1,024 tokens
    python benchmarks/fp8.py gradients FOLDER      one step on 4,096 tokens, with the fast and the reference kernels

FOLDER is the published config cut to five layers, which takes 25 GB:

    gloam init --config GLM-5.2-FP8/config.json --layers 5 --save-dtype fp8 --output-dir FOLDER

The command under test is $GLOAM, or else `gloam`.
"""

import argparse
import json
import os
import re
import shlex
import subprocess
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

import torch
from ranks import SMALL, gloam, write_data, write_model
from safetensors import safe_open
from safetensors.torch import load_file, save_file

ATTENTION = "q_a_proj,q_b_proj,kv_a_proj_with_mqa,kv_b_proj,o_proj"
GIB = 2**30


@dataclass
class Run:
    seconds_to_start: float = 0
    processor_seconds: float = 0
    anonymous_bytes: int = 0
    steps: list[dict[str, float]] = field(default_factory=list)


def watch_memory(pid: int, run: Run, done: threading.Event) -> None:
    """The kernel keeps no peak of the anonymous memory alone. gloam keeps what it frees, so sampling finds it."""
    while not done.wait(0.05):
        if found := re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{pid}/status").read_text()):
            run.anonymous_bytes = max(run.anonymous_bytes, 1024 * int(found[1]))


def train(model: Path, work: Path, name: str, options: str) -> Run:
    paths = ["--model", model, "--dataset", work / "data.jsonl", "--output-dir", work / name]
    command = [*shlex.split(os.environ.get("GLOAM", "gloam")), "train", *map(str, paths), *options.split()]
    run, done, start = Run(), threading.Event(), time.monotonic()
    process = subprocess.Popen(
        [*command, "--overwrite", "--batch-size", "1"], stderr=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True
    )
    watcher = threading.Thread(target=watch_memory, args=(process.pid, run, done))
    watcher.start()
    said = ""
    for line in process.stderr or []:
        said += line
        if re.match(r"\d+ steps? of ", line):  # the last message before the first step
            run.seconds_to_start = time.monotonic() - start
    done.set()
    watcher.join()
    _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        raise SystemExit(f"{shlex.join(command)}\n{said}")
    run.processor_seconds = usage.ru_utime + usage.ru_stime
    rows = map(json.loads, (work / name / "metrics.jsonl").read_text().splitlines())
    run.steps = [row for row in rows if "loss" in row]
    return run


def vocabulary_of(model: Path) -> int:
    return int(json.loads((model / "config.json").read_text())["vocab_size"])


def step(work: Path, extra: str) -> None:
    write_model(work, SMALL)
    gloam("export", "--model", work / "model", "--save-dtype", "fp8", "--output-dir", work / "fp8")
    write_data(work, [2048], vocabulary_of(work / "model"))
    options = f"--target-modules {ATTENTION} --max-steps 3 --recompute none {extra}"
    by_clock, by_processor = [], []
    for _ in range(3):
        plain, packed = (train(work / model, work, "run", options) for model in ("model", "fp8"))
        plain_seconds, packed_seconds = (min(s["step_seconds"] for s in run.steps[1:]) for run in (plain, packed))
        by_clock.append(packed_seconds / plain_seconds)
        by_processor.append(packed.processor_seconds / plain.processor_seconds)
        print(f"float32 {plain_seconds:.2f} s, FP8 {packed_seconds:.2f} s; processor time {by_processor[-1]:.3f}x")
    print(f"FP8 over float32: {median(by_clock):.3f} by the clock, {median(by_processor):.3f} in processor time")


def drop_from_page_cache(model: Path) -> None:
    for file in model.glob("*.safetensors"):
        with file.open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def large(model: Path, work: Path, extra: str) -> None:
    write_data(work, [1024], vocabulary_of(model))
    drop_from_page_cache(model)
    run = train(model, work, "run", f"--max-steps 2 {extra}")
    print(f"{sum(file.stat().st_size for file in model.glob('*.safetensors')) / 1e9:.1f} GB of weights")
    print(f"the first step starts after {run.seconds_to_start:.1f} s")
    print(f"anonymous memory peaks at {run.anonymous_bytes / GIB:.2f} GiB")
    for row in run.steps:
        print(f"step {row['step']}: loss {row['loss']:.4f}, {row['step_seconds']:.0f} s")
    print(f"{run.processor_seconds / len(run.steps):.0f} s of processor time a step")


def write_adapter(model: Path, folder: Path, rank: int = 16) -> None:
    """On all linear layers, with B non-zero, so that A gets a gradient too."""
    torch.manual_seed(0)
    factors, modules = {}, []
    for file in sorted(model.glob("*.safetensors")):
        with safe_open(file, "pt") as opened:
            for name in sorted(opened.keys()):
                if not re.search(r"_proj\w*\.weight$", name) or re.search(r"\.(experts|indexer)\.", name):
                    continue
                outer, inner = opened.get_slice(name).get_shape()
                modules.append(name.removesuffix(".weight"))
                factors[f"base_model.model.{modules[-1]}.lora_A.weight"] = torch.randn(rank, inner) / inner**0.5
                factors[f"base_model.model.{modules[-1]}.lora_B.weight"] = torch.randn(outer, rank) * 0.02
    folder.mkdir()
    save_file(factors, folder / "adapter_model.safetensors")
    config = dict(peft_type="LORA", r=rank, lora_alpha=rank, target_modules=modules)
    (folder / "adapter_config.json").write_text(json.dumps(config))


def gradients(model: Path, work: Path, extra: str) -> None:
    """Each run makes its own top-k choices, so a few near ties go different ways. `gloam verify` replays them."""
    write_data(work, [4096], vocabulary_of(model))
    write_adapter(model, work / "adapter")
    options = f"--adapter {work / 'adapter'} --max-steps 1 --optimizer sgd --learning-rate 1 --max-grad-norm 0"
    options += f" --lr-scheduler constant --recompute layer {extra}"
    kinds = ["fast", "reference"]
    with ThreadPoolExecutor(2) as pool:
        runs = list(pool.map(lambda kind: train(model, work, kind, f"{options} --kernels {kind} --threads 1"), kinds))
    for kind, run in zip(kinds, runs, strict=True):
        [row] = run.steps
        print(
            f"{kind}: loss {row['loss']:.6f}, gradient norm {row['grad_norm']:.6f}, "
            f"{run.processor_seconds:.0f} s of processor time, {run.anonymous_bytes / GIB:.2f} GiB"
        )
    start, fast, right = (
        load_file(work / f / "adapter_model.safetensors") for f in ("adapter", "fast/final", "reference/final")
    )
    errors = {name: float((fast[name] - right[name]).norm() / (right[name] - start[name]).norm()) for name in start}
    worst = max(errors, key=errors.__getitem__)
    print(f"all finite: {all(bool(tensor.isfinite().all()) for tensor in fast.values())}")
    print(f"{len(errors)} gradients differ by {median(errors.values()):.1e} in the median")
    print(f"and by {errors[worst]:.1e} at worst, in {worst}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=["step", "large", "gradients"])
    parser.add_argument("model", type=Path, nargs="?")
    parser.add_argument("--options", default="", help="more flags for gloam train")
    arguments = parser.parse_args()
    if (arguments.command == "step") != (arguments.model is None):
        parser.error("large and gradients take a FOLDER, and step takes none")
    with tempfile.TemporaryDirectory() as folder:
        if arguments.command == "step":
            step(Path(folder), arguments.options)
        else:
            {"large": large, "gradients": gradients}[arguments.command](
                arguments.model, Path(folder), arguments.options
            )


if __name__ == "__main__":
    main()
