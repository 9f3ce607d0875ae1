"""Whole training steps on a GPU, beside the card's limit and beside transformers with PEFT.

    python benchmarks/gpu_steps.py                        every workload
    python benchmarks/gpu_steps.py glm52-8k --only gloam --options="--recompute layer"
    python benchmarks/gpu_steps.py --rehearse             narrow models on the CPU, whose figures mean nothing

The limit is the time of a step's unavoidable matmuls, at the rate that one large matmul sustains on this card. The
workloads are sized for a card of 80 GB, and a model takes up to 35 GB of disk while it is written.
The command under test is $GLOAM, or else `gloam`.
"""

import argparse
import json
import multiprocessing
import re
import shlex
import shutil
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import TypeVar

import torch
from gpu_random import write_random_model
from gpu_workloads import WORKLOADS, Model, Workload, needed_flops, prepare_training, shrunk
from jobs import gloam, read_steps

STEPS = 4  # the first warms up, and the fastest of the others counts
DEVICE_EVENTS = {"kernel", "gpu_memcpy", "gpu_memset"}
NAMESPACES = re.compile(r"^void |(?:\w+|\(anonymous namespace\))::")

Result = TypeVar("Result")


def in_own_process(function: Callable[..., Result], *arguments: object) -> Result:
    """A process keeps some of the card's memory until it ends, and gloam is to have all of it."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def sustained_flops(device: str) -> float:
    """Over about a second, since a card slows down once it reaches its power limit."""
    size, repeats = (8192, 600) if device == "cuda" else (128, 4)
    left, right, product = torch.randn(3, size, size, dtype=torch.bfloat16, device=device)

    def seconds_for(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            torch.mm(left, right.T, out=product)
        torch.get_device_module(device).synchronize()
        return time.perf_counter() - start

    seconds_for(1)
    return 2 * size**3 * repeats / seconds_for(repeats)


def time_peer(workload: Workload, device: str) -> tuple[list[float], int]:
    import gpu_peer  # only here, so that --only gloam needs no PEFT

    return gpu_peer.time_steps(workload, STEPS, device)


def kernel_table(profile: Path, rows: int) -> list[str]:
    """What kept the card busy in the step of a --profile file, the costliest first."""
    milliseconds = defaultdict(list)
    for event in json.loads(profile.read_text())["traceEvents"]:
        if event.get("cat") in DEVICE_EVENTS:
            milliseconds[NAMESPACES.sub("", event["name"])].append(event["dur"] / 1000)
    kernels = sorted(((sum(times), len(times), name) for name, times in milliseconds.items()), reverse=True)
    everything = (sum(map(sum, milliseconds.values())), sum(map(len, milliseconds.values())), "all kernels and copies")
    return [
        f"{total:9.1f} ms in {count:6} launches: {name:.110}" for total, count, name in [everything, *kernels[:rows]]
    ]


class Comparison:
    def __init__(self, arguments: argparse.Namespace, work: Path) -> None:
        self.arguments, self.work = arguments, work
        self.device = "cpu" if arguments.rehearse else "cuda"
        self.flops = in_own_process(sustained_flops, self.device)

    def model_folder(self, model: Model) -> Path:
        """Only the latest model is kept, to spare the disk."""
        models = (self.arguments.folder or self.work) / (
            "rehearsal-models" if self.arguments.rehearse else "gpu-models"
        )
        if not (models / model.name).exists():
            if models.exists():
                shutil.rmtree(models)
            write_random_model(model, models / model.name)
        return models / model.name

    def print_side(self, side: str, workload: Workload, seconds: float, peak_bytes: float) -> None:
        share = needed_flops(workload) / self.flops / seconds
        depth = workload.model.text["num_hidden_layers"] / workload.model.published_layers
        print(
            f"  {side:5} {seconds * 1000:7.0f} ms a step, {share:4.0%} of the limit, {peak_bytes / 2**30:4.1f} GiB, "
            f"an estimated {workload.tokens / seconds * depth:,.0f} tokens/s for the whole model"
        )

    def run_gloam(self, workload: Workload, work: Path) -> float:
        training = prepare_training(workload, self.model_folder(workload.model), work)
        # Profiling slows a step down, so it gets one of its own.
        options = f"--device {self.device} --max-steps {STEPS + 1} --profile {STEPS + 1} {self.arguments.options}"
        if self.device == "cuda":
            options = f"{workload.card_options} {options}"
        gloam(*training, *shlex.split(options))
        steps = [row for row in read_steps(work / "run") if "loss" in row]
        seconds = min(step["step_seconds"] for step in steps[1:STEPS])
        self.print_side("gloam", workload, seconds, steps[-1].get("peak_device_memory_bytes", 0))
        for line in kernel_table(min(work.glob("run/profile/*.json")), self.arguments.kernels):
            print(f"    {line}")
        shutil.rmtree(work)  # full tuning has saved a whole model there
        return seconds

    def run_peer(self, workload: Workload) -> float | None:
        try:
            steps, peak_bytes = in_own_process(time_peer, workload, self.device)
        except torch.OutOfMemoryError:  # as it does on KDA without fla's kernels
            print("  the peer runs out of memory")
            return None
        self.print_side("peer", workload, min(steps[1:]), peak_bytes)
        return min(steps[1:])

    def run(self, name: str) -> list[str]:
        """Prints the workload's figures, and returns the thresholds that gloam missed."""
        arguments, missed = self.arguments, []
        workload = shrunk(WORKLOADS[name]) if arguments.rehearse else WORKLOADS[name]
        limit = needed_flops(workload) / self.flops
        print(f"{name}: {workload.tokens:,} tokens, whose limit is {limit * 1000:.0f} ms")
        ours = self.run_gloam(workload, self.work / name) if arguments.only != "peer" else None
        if ours and limit / ours < arguments.limit:
            missed.append(f"{name} is below {arguments.limit:.0%} of the limit")
        if not workload.has_peer:
            print("  the peer does not run this workload")
        elif arguments.only != "gloam":
            theirs = self.run_peer(workload)
            if ours and theirs:
                print(f"  gloam has {theirs / ours:.2f} times the peer's speed")
                if theirs / ours < arguments.speedup:
                    missed.append(f"{name} is below {arguments.speedup:g} times the peer's speed")
        return missed


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--only", choices=["gloam", "peer"], help="leave the other side out")
    parser.add_argument("--options", default="", help="more flags for gloam train")
    parser.add_argument("--folder", type=Path, help="where the latest model stays for the next call (default: nowhere)")
    parser.add_argument("--kernels", type=int, default=8, help="the number of gloam's kernels to list")
    parser.add_argument("--limit", type=float, default=0, help="the share of the limit that gloam must reach")
    parser.add_argument("--speedup", type=float, default=0, help="the multiple of the peer's speed that it must reach")
    parser.add_argument("--rehearse", action="store_true", help="run narrow models on the CPU")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.workloads if name not in WORKLOADS]:
        parser.error(f"there is no workload {unknown[0]}. Choose from {', '.join(WORKLOADS)}.")
    if (arguments.only and arguments.speedup) or (arguments.only == "peer" and arguments.limit):
        parser.error(f"--only {arguments.only} leaves out the side that the threshold needs.")
    if not arguments.rehearse and not torch.cuda.is_available():
        parser.error("torch finds no GPU. --rehearse runs without one.")
    return arguments


def main() -> None:
    arguments, failures = parse_arguments(), []
    with tempfile.TemporaryDirectory() as work:
        comparison = Comparison(arguments, Path(work))
        if arguments.rehearse:
            print("This is a rehearsal on the CPU: its figures mean nothing.")
        print(f"A large matmul in bfloat16 sustains {comparison.flops / 1e12:.0f} TFLOP/s.")
        for name in arguments.workloads or WORKLOADS:
            try:
                failures += comparison.run(name)
            except (SystemExit, RuntimeError, OSError) as error:  # from gloam, torch or the disk; the next may fit
                print(f"  failed: {error}")
                failures.append(f"{name} failed")
            sys.stdout.flush()
    if failures:
        raise SystemExit("\n".join(failures))


if __name__ == "__main__":
    main()
