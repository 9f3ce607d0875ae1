"""What ranks buy: memory under context parallel, and speed under data parallel.

    python benchmarks/ranks.py context    checks a long packed step against one rank, and prints peak memory
    python benchmarks/ranks.py scaling    times two ranks against two separate runs; use a quiet machine

The command under test is $GLOAM, or else `gloam`.
"""

import argparse
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

from jobs import CHAT, NARROW, SMALL, UPDATE_TOLERANCE, train, update_error, write_data, write_model

FULL = "--tuner full --recompute none"
LOSS_TOLERANCE = 1e-5


def context(work: Path, longest: int) -> None:
    write_model(work, NARROW)
    print("Peak memory of the largest rank, and how far 4 ranks are from 1\n")
    print("| longest sample | 1 rank | 2 ranks | 4 ranks | loss | worst update |\n" + "| ---: " * 6 + "|")
    for length in (longest // 8, longest // 4, longest // 2, longest):
        lengths = [301, length, 3, 1000]
        write_data(work, lengths, vocabulary=256)
        step = f"{FULL} --max-steps 1 --batch-size {len(lengths)} --max-length {max(lengths)}"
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
        options = f"{FULL} --threads 1 --max-steps {steps + 1} --nproc {ranks} --batch-size {len(CHAT) * ranks}"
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
