"""Post-trains SmolLM2 with gloam and with TRL, and compares the time and the memory of a step.

    python benchmarks/post_training.py dpo     also fails unless both give the same loss curve
    python benchmarks/post_training.py grpo
    python benchmarks/post_training.py dpo --checkpointing on off     TRL with and without gradient checkpointing

Both train the same LoRA adapter in float32 on the CPU, with AdamW, the same threads and a process of their own. TRL
keeps its other defaults, and under grpo draws its answers with transformers. The first step is not timed. On a CPU,
TRL puts every position through the output head, even those of the prompt, so the ratios do not carry over to a GPU.

The command under test is $GLOAM, or else `gloam`. Use a quiet machine.
"""

import argparse
import contextlib
import inspect
import itertools
import json
import os
import random
import re
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jobs import Step, command, gloam, read_steps
from smollm2_curve import MODEL, TOLERANCE, read_lines

RATE = 2e-5  # At a higher one the pairs are soon told apart, and two curves near 0 would agree for nothing.
NAMES = ["Ada", "Ben", "Chen", "Dara", "Emil", "Farah", "Gus", "Hana"]
GOODS = ["apples", "candles", "stamps", "marbles", "tickets", "pencils"]
PLACES = ["a lighthouse", "a night train", "an old orchard", "a frozen lake", "a city market", "a mountain pass"]


class Run(NamedTuple):
    steps: list[Step]
    peak_bytes: int

    @property
    def seconds(self) -> float:
        return statistics.median(step["step_seconds"] for step in self.steps[1:])

    @property
    def answer_tokens(self) -> float:
        return statistics.mean(step["answer_tokens"] for step in self.steps[1:])


def pair(draw: random.Random) -> dict[str, object]:
    """A worked sum, and one with a slip. It is plain text, since under a template TRL scores one more token."""
    name, goods = draw.choice(NAMES), draw.choice(GOODS)
    boxes, each, given = draw.randint(3, 9), draw.randint(11, 40), draw.randint(2, 30)

    def worked(total: int) -> str:
        return f" The boxes hold {boxes} * {each} = {total} {goods}, and {total} - {given} = {total - given} are left."

    return {
        "prompt": f"Question: {name} has {boxes} boxes of {each} {goods} and sells {given}. What is left?\nAnswer:",
        "chosen": worked(boxes * each),
        "rejected": worked(draw.choice([boxes + each + given, boxes * (each + 1)])) + draw.choice(["", " I think."]),
    }


def prompt(draw: random.Random) -> dict[str, object]:
    """It asks for a long answer, so that nearly all are cut, and both trainers draw about as many tokens."""
    request = f"Write a long story in which {draw.choice(NAMES)} finds {draw.choice(GOODS)} at {draw.choice(PLACES)}."
    return {"prompt": [{"role": "user", "content": request}]}


def common_tokens(completion_ids: list[list[int]], **rest: object) -> list[float | None]:
    """Low ids are frequent tokens. Two answers hardly ever tie, so every group has a gradient."""
    return [-sum(ids) / len(ids) / 1000 for ids in completion_ids]


def train_peer(work: Path, options: argparse.Namespace) -> None:
    """Writes the metrics that gloam would, under gloam's names."""
    # Imported here, since only the peer's process needs them.
    import datasets
    import peft
    import torch
    import transformers
    from trl.trainer.dpo_config import DPOConfig
    from trl.trainer.dpo_trainer import DPOTrainer
    from trl.trainer.grpo_config import GRPOConfig
    from trl.trainer.grpo_trainer import GRPOTrainer

    ends = [time.perf_counter()]

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *arguments: Any, **keywords: Any) -> None:
            ends.append(time.perf_counter())

    torch.set_num_threads(options.threads)
    base = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    given: dict[str, Any] = dict(
        model=peft.PeftModel.from_pretrained(base, work / "start/final", is_trainable=True),
        processing_class=transformers.AutoTokenizer.from_pretrained(options.model),
        train_dataset=datasets.Dataset.from_list(read_lines((work / "data.jsonl").read_text())),
        callbacks=[Clock()],
    )
    settings: dict[str, Any] = dict(
        output_dir=str(work / "trl"),
        use_cpu=True,
        bf16=False,
        activation_checkpointing=options.checkpointing == ["on"],
        learning_rate=RATE,
        lr_scheduler_type="constant",
        max_steps=options.steps,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer: transformers.Trainer
    if options.objective == "dpo":
        settings |= dict(per_device_train_batch_size=options.batch_size, train_sampling_strategy="sequential")
        trainer = DPOTrainer(args=DPOConfig(**settings), **given)
    else:
        # TRL draws all answers of a step at once, and then trains on a group at a time.
        settings |= dict(
            num_generations=options.generations,
            per_device_train_batch_size=options.generations,
            gradient_accumulation_steps=options.batch_size,
            max_completion_length=options.new_tokens,
            shuffle_dataset=False,
        )
        trainer = GRPOTrainer(args=GRPOConfig(**settings), reward_funcs=common_tokens, **given)
    trainer.train()
    logs = [log for log in trainer.state.log_history if "loss" in log]
    with (work / "trl/metrics.jsonl").open("w") as file:
        for log, (start, end) in zip(logs, itertools.pairwise(ends), strict=True):
            step = {"loss": log["loss"], "step_seconds": end - start}
            if options.objective == "grpo":
                step["answer_tokens"] = log["completions/mean_length"]
                step["idle_groups"] = log["frac_reward_zero_std"] * options.batch_size
            print(json.dumps(step), file=file)


def peaks(process: int) -> Iterator[int]:
    """The peak resident bytes of a process and of each living descendant. Any of them may end meanwhile."""
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        if found := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process}/status").read_text()):
            yield 1024 * int(found[1])
        for children in Path(f"/proc/{process}/task").glob("*/children"):
            for child in children.read_text().split():
                yield from peaks(int(child))


def measure(words: list[str], output: Path, threads: int) -> Run:
    """The memory is that of all processes together, since gloam keeps its tokenizer and its rewards in others."""
    print("$", shlex.join(words), file=sys.stderr)
    environment = os.environ | {"OMP_NUM_THREADS": str(threads), "HF_HUB_DISABLE_TELEMETRY": "1"}
    peak = 0
    with subprocess.Popen(words, stdout=sys.stderr, env=environment) as process:
        while process.poll() is None:
            peak = max(peak, sum(peaks(process.pid)))
            time.sleep(0.2)
    if process.returncode != 0:
        sys.exit(f"{words[0]} ended with status {process.returncode}")
    return Run(read_steps(output), peak)


def train_all(work: Path, options: argparse.Namespace) -> dict[str, Run]:
    draw, make_row = random.Random(0), pair if options.objective == "dpo" else prompt
    rows = [make_row(draw) for _ in range(options.steps * options.batch_size)]
    (work / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    train = ["train", "--model", options.model, "--device", "cpu", "--dtype", "float32", "--threads", options.threads]
    # At a rate of 0 gloam saves the adapter that it starts from.
    (work / "start.jsonl").write_text(json.dumps({"input_ids": [5, 6, 7]}))
    start = ["--dataset", work / "start.jsonl", "--output-dir", work / "start", "--save-dtype", "float32"]
    gloam(*train, *start, "--learning-rate", 0, "--batch-size", 1, "--max-steps", 1)

    train += ["--objective", options.objective, "--dataset", work / "data.jsonl", "--adapter", work / "start/final"]
    train += ["--output-dir", work / "gloam", "--batch-size", options.batch_size, "--max-steps", options.steps]
    train += ["--no-shuffle", "--learning-rate", RATE, "--lr-scheduler", "constant", "--warmup-steps", 0]
    if options.objective == "grpo":
        # This file would bring torch into the reward's process.
        (work / "reward.py").write_text(inspect.getsource(common_tokens))
        train += ["--reward", f"{work}/reward.py:common_tokens", "--num-generations", options.generations]
        train += ["--max-new-tokens", options.new_tokens]
    runs = {"gloam": measure(command(*train), work / "gloam", options.threads)}
    for setting in options.checkpointing:
        peer = [sys.executable, __file__, *sys.argv[1:], "--checkpointing", setting, "--peer", str(work)]
        runs[f"TRL, checkpointing {setting}"] = measure(peer, work / "trl", options.threads)
    return runs


def print_costs(runs: dict[str, Run]) -> None:
    own = runs["gloam"]
    print("| trainer | median step | of gloam's | peak memory | of gloam's |\n| --- " + "| ---: " * 4 + "|")
    for name, run in runs.items():
        seconds = f"{run.seconds:.2f} s | {run.seconds / own.seconds:.2f}"
        print(f"| {name} | {seconds} | {run.peak_bytes / 2**30:.2f} GiB | {run.peak_bytes / own.peak_bytes:.2f} |")


def compare_curves(runs: dict[str, Run]) -> None:
    losses = list(zip(*([step["loss"] for step in run.steps] for run in runs.values()), strict=True))
    differences = [max(abs(own - peer) for peer in peers) for own, *peers in losses]
    print(f"| step | {' | '.join(runs)} | difference |\n" + "| ---: " * (len(runs) + 2) + "|")
    for step, (row, difference) in enumerate(zip(losses, differences, strict=True), 1):
        print(f"| {step} | {' | '.join(f'{loss:.5f}' for loss in row)} | {difference:.1e} |")
    print(f"\nlargest difference: {max(differences):.1e}, against a tolerance of {TOLERANCE:.0e}")
    if not all(difference <= TOLERANCE for difference in differences):
        sys.exit("The loss curves differ.")


def compare_answers(runs: dict[str, Run]) -> None:
    """Each trainer draws its own answers, so the times compare only if the work was alike."""
    for name, run in runs.items():
        print(f"{name}: {run.answer_tokens:.1f} tokens an answer")
    if any(step["idle_groups"] > 0 for run in runs.values() for step in run.steps):
        sys.exit("A group had no gradient. gloam skips such a group and TRL does not, so the times do not compare.")
    lengths = [run.answer_tokens for run in runs.values()]
    if min(lengths) < 0.95 * max(lengths):
        sys.exit("The answers' lengths differ by over 5%, so the times do not compare. Lower --new-tokens.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("objective", choices=["dpo", "grpo"])
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--steps", type=int, help="default: 20 for dpo, and 5 for grpo")
    parser.add_argument("--batch-size", type=int, help="default: 4 pairs, or 2 prompts")
    parser.add_argument("--generations", type=int, default=8, help="answers for each prompt")
    parser.add_argument("--new-tokens", type=int, default=32, help="cut an answer after so many")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument(
        "--checkpointing", nargs="+", choices=["on", "off"], default=["on"], help="TRL's (default: on, as in TRL)"
    )
    parser.add_argument("--peer", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    steps, batch_size = (20, 4) if options.objective == "dpo" else (5, 2)
    options.steps, options.batch_size = options.steps or steps, options.batch_size or batch_size
    if options.steps < 2:
        parser.error("--steps must be 2 or more, since the first is not timed")
    if options.peer:
        return train_peer(options.peer, options)
    with tempfile.TemporaryDirectory() as work:
        runs = train_all(Path(work), options)
    print_costs(runs)
    print()
    return compare_curves(runs) if options.objective == "dpo" else compare_answers(runs)


if __name__ == "__main__":
    main()
