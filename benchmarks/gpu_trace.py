"""Lists a training step's work on the mock GPU, and estimates its time on an H100. No card is needed, or measured.

An operation costs the largest of three times: for its arithmetic, for its bytes, and for its launches. A step costs the
sum of those. Exchanges between ranks are listed in bytes, and are not part of the estimate.
"""

import argparse
import csv
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from gpu_hollow import write_hollow_model
from gpu_workloads import WORKLOADS, Workload, needed_flops, prepare_training

FLOPS = {"library": 650e12, "own": 400e12}
MEASURED_FLOPS = {"quantised experts' matmul": 500e12}  # just under its lowest rate on FP8 in gpu_kernels.cpp
BYTES_A_SECOND = 2.6e12
LAUNCH_SECONDS = 10e-6
STEP = 4  # the steps before it also check that every gradient is alive

# The shares of the limit that the estimate must reach on one rank.
TARGETS = {
    "llama-4k": 0.70,
    "glm47-4k": 0.45,
    "glm52-chat": 0.45,
    "glm52-32k": 0.40,
    "glm52-8k": 0.33,
    "glm52-experts": 0.33,
    "flash-32k": 0.33,
}


@dataclass(frozen=True)
class Work:
    """A line of the trace: see tests/mock_gpu/trace.h."""

    scopes: tuple[str, ...]
    kind: str
    name: str
    launches: int
    flops: float
    bytes: float

    @property
    def seconds(self) -> float:
        if self.kind not in FLOPS or self.launches == 0:
            return 0
        rate = MEASURED_FLOPS.get(self.name, FLOPS[self.kind])
        return max(self.flops / rate, self.bytes / BYTES_A_SECOND, self.launches * LAUNCH_SECONDS)


def launches(work: Iterable[Work]) -> int:
    return sum(piece.launches for piece in work)


def waits(work: Iterable[Work]) -> int:
    return sum(piece.kind == "wait" for piece in work)


def seconds(work: Iterable[Work]) -> float:
    return sum(piece.seconds for piece in work)


def finished_steps(trace: Path) -> list[list[Work]]:
    text = trace.read_text() if trace.exists() else ""
    steps: list[list[Work]] = [[]]
    for scopes, kind, name, count, flops, size in csv.reader(text.split("\n")[:-1], delimiter="\t"):
        if kind == "step":
            steps.append([])
        else:
            steps[-1].append(Work(tuple(scopes.split("/")), kind, name, int(count), float(flops), float(size)))
    return steps[:-1]


@dataclass(frozen=True)
class Step:
    work: list[Work]  # of rank 0
    peak_bytes: int
    log: str


def trace_step(gloam: Path, workload: Workload, options: Sequence[str] = (), ranks: int = 1) -> Step:
    """Each rank has the workload's samples. The run is ended once the step is traced, and so saves nothing."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_hollow_model(workload.model, folder / "model")
        arguments = prepare_training(replace(workload, lengths=workload.lengths * ranks), folder / "model", folder)
        command = [str(gloam), *arguments, "--max-steps", "1000", "--nproc", str(ranks), *options]
        mock = {
            "GLOAM_GPU_MODULE": str(gloam.resolve().with_name("gloam_mock_gpu.so")),
            "GLOAM_MOCK_CARD": "sm_90",
            "GLOAM_MOCK_TRACE": name,
        }
        log = folder / "log"
        with log.open("w") as file:
            run = subprocess.Popen(command, env=os.environ | mock, stdout=file, stderr=file, start_new_session=True)
        try:
            while len(steps := finished_steps(folder / "rank-0.tsv")) < STEP:
                if run.poll() is not None:
                    raise RuntimeError(f"{shlex.join(command)} ended with status {run.returncode}:\n{log.read_text()}")
                time.sleep(0.5)
        finally:
            if run.poll() is None:
                os.killpg(run.pid, signal.SIGKILL)
                run.wait()
        metrics = json.loads((folder / "run/metrics.jsonl").read_text().splitlines()[STEP - 2])
        return Step(steps[STEP - 1], metrics["peak_device_memory_bytes"], log.read_text())


def print_table(work: list[Work], rows: int, by_scope: bool) -> None:
    groups = defaultdict(list)
    for piece in work:
        if piece.kind in FLOPS:
            groups["/".join(piece.scopes) if by_scope else piece.name].append(piece)
    print(f"  {'ms':>8} {'launches':>8} {'TFLOP':>8} {'GB':>8}")
    for name, pieces in sorted(groups.items(), key=lambda group: -seconds(group[1]))[:rows]:
        flops, size = sum(piece.flops for piece in pieces), sum(piece.bytes for piece in pieces)
        print(f"  {seconds(pieces) * 1e3:8.1f} {launches(pieces):8} {flops / 1e12:8.2f} {size / 1e9:8.1f}  {name}")


def report(name: str, args: argparse.Namespace) -> float:
    """Returns the share of the limit."""
    workload = WORKLOADS[name]
    options = shlex.split(args.options)
    if "n_routed_experts" in workload.model.text:
        options = ["--expert-parallel", str(args.ranks), *options]
    step = trace_step(args.gloam, workload, options, args.ranks)
    limit, estimate = needed_flops(workload) / FLOPS["library"], seconds(step.work)
    sent = sum(piece.bytes for piece in step.work if piece.kind == "link")
    print(
        f"{name}: an estimated {estimate * 1e3:.0f} ms a step, {limit / estimate:.1%} of the limit; "
        f"{launches(step.work)} launches, {waits(step.work)} waits, {step.peak_bytes / 2**30:.1f} GiB"
        + (f", {sent / 1e9:.1f} GB sent" if args.ranks > 1 else ""),
        flush=True,
    )
    if args.rows > 0:
        print_table(step.work, args.rows, args.by_scope)
    return limit / estimate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"default: all of {', '.join(WORKLOADS)}")
    parser.add_argument("--gloam", type=Path, default=Path("build/gloam"), help="with gloam_mock_gpu.so beside it")
    parser.add_argument("--ranks", type=int, default=1, help="trace one of so many, over which the experts are spread")
    parser.add_argument("--options", default="", help="more options for gloam train")
    parser.add_argument("--rows", type=int, default=12, help="how many of the costliest operations to list")
    parser.add_argument("--by-scope", action="store_true", help="list the parts of the step instead")
    args = parser.parse_args()
    if unknown := set(args.workloads) - WORKLOADS.keys():
        parser.error(f"there is no workload {', '.join(sorted(unknown))}. There are {', '.join(WORKLOADS)}.")
    shares = {name: report(name, args) for name in args.workloads or WORKLOADS}
    short = [name for name, share in shares.items() if share < TARGETS.get(name, 0)]
    if short and args.ranks == 1 and not args.options:
        sys.exit("short of the target: " + ", ".join(f"{name} ({TARGETS[name]:.0%})" for name in short))


if __name__ == "__main__":
    main()
