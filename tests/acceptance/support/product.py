"""Runs the gloam command named by $GLOAM and reads what it writes."""

import json
import os
import shlex
import subprocess
from collections import UserString
from pathlib import Path

import torch

TIMEOUT = 300
STOPPED = 75  # A run that has saved and stopped before its end exits with this status.


class Word(UserString):
    """A text that is one word of a command, whatever spaces it holds."""


def command(*words: object) -> list[str]:
    """Strings may hold several words; paths and numbers are one word each."""
    split = [part for word in words for part in (word.split() if isinstance(word, str) else [str(word)])]
    return shlex.split(os.environ.get("GLOAM", "gloam")) + split


def attempt(*words: object) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command(*words), capture_output=True, text=True, timeout=TIMEOUT, check=False)


def run(*words: object) -> str:
    result = attempt(*words)
    assert result.returncode == 0, f"{shlex.join(result.args)}\nexit {result.returncode}\n{result.stderr[-2000:]}"
    return result.stdout


def refuses(*words: object, naming: list[str]) -> None:
    result = attempt(*words)
    assert result.returncode in (1, 2), f"exit {result.returncode} where a refusal was due\n{result.stderr[-2000:]}"
    assert all(cause in result.stderr for cause in naming), f"the message should name {naming}:\n{result.stderr}"


def error(*words: object, status: int = 1) -> str:
    """The one message with which gloam refuses a command."""
    result = attempt(*words)
    assert result.returncode == status, result.stderr[-2000:]
    assert result.stdout == ""
    *_, message = lines = result.stderr.splitlines()
    assert [line for line in lines if line.startswith("gloam: error: ")] == [message]
    return message


def messages(*words: object) -> str:
    """What a command that succeeds says on stderr."""
    result = attempt(*words)
    assert result.returncode == 0, result.stderr[-2000:]
    return result.stderr


def report(*words: object) -> dict:
    """What a command prints with --json."""
    return json.loads(run(*words, "--json"))


def preview(model: Path, dataset: Path, *options: object) -> list[dict]:
    lines = run("preview --json --model", model, "--dataset", dataset, *options).splitlines()
    return [json.loads(line) for line in lines]


def logprobs(model: Path, dataset: Path, *options: object) -> list[torch.Tensor]:
    file = dataset.with_suffix(".logprobs")
    file.unlink(missing_ok=True)
    run("eval --dtype float32 --max-length 1024 --model", model, "--dataset", dataset, "--logprobs", file, *options)
    return [torch.tensor(json.loads(line)["logprobs"]) for line in file.read_text().splitlines()]


def training(model: Path, dataset: Path, output: Path, *options: object) -> list[object]:
    """A plain run in which every step sees the whole dataset. A later option overrides an earlier one."""
    return [
        "train --model",
        model,
        "--dataset",
        dataset,
        "--output-dir",
        output,
        "--batch-size",
        len(dataset.read_text().splitlines()),
        "--dtype float32 --save-dtype float32 --max-length 1024 --no-shuffle --max-steps 1",
        "--lr-scheduler constant --warmup-steps 0 --weight-decay 0 --max-grad-norm 0",
        *options,
    ]


def steps(output: Path) -> list[dict]:
    """The steps logged so far. A run may be under way, so an unfinished line is left out."""
    file = output / "metrics.jsonl"
    lines = file.read_text().split("\n")[:-1] if file.exists() else []
    return [row for row in map(json.loads, lines) if "loss" in row]


def train(model: Path, dataset: Path, output: Path, *options: object) -> list[dict]:
    run(*training(model, dataset, output, *options))
    return steps(output)
