"""Holds a layout of ranks against one rank of gloam, which other tests hold against transformers."""

import json
import random
import re
from pathlib import Path

import torch
from pytest import approx

import checks
import product
import tiny

TP, CP, EP, PP = (f"--{axis}-parallel" for axis in ("tensor", "context", "expert", "pipeline"))

# The second step shows whether the first one's update reached every rank.
TWO_STEPS = "--threads 1 --tuner full --optimizer sgd --learning-rate 0.05 --max-steps 2"


def write_samples(file: Path, lengths: list[int], *, unlabelled: tuple[int, ...] = (), seed: int = 0) -> Path:
    """The first third of a sample carries no loss, nor does any of a sample whose index is in `unlabelled`."""
    draw = random.Random(seed)
    samples = []
    for index, length in enumerate(lengths):
        ids = [draw.randrange(2, 250) for _ in range(length)]
        prompt = length if index in unlabelled else length // 3
        samples.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    return tiny.write_dataset(samples, file)


def assert_same_run(found: Path, right: Path, start: Path) -> None:
    """Two output folders hold the same steps and, within rounding, the same change to the weights in `start`."""
    assert product.steps(right)
    for key, tolerance in {"step": 0, "tokens": 0, "loss": 1e-5, "grad_norm": 1e-4}.items():
        expected = [step[key] for step in product.steps(right)]
        assert [step[key] for step in product.steps(found)] == approx(expected, rel=tolerance), key
    before, after = tiny.read_weights(start), tiny.read_weights(right / "final")
    updates = {name: after[name] - old for name, old in before.items() if not after[name].equal(old)}
    assert updates, "nothing was trained"
    checks.assert_moved(before, tiny.read_weights(found / "final"), updates, tolerance=2e-3)


def trains_as_one_rank(work: Path, model: Path, dataset: Path, layout: str, options: str = "") -> None:
    product.train(model, dataset, work / "one", TWO_STEPS, options)
    product.train(model, dataset, work / "many", TWO_STEPS, options, layout)
    assert_same_run(work / "many", work / "one", model)


def evaluates_as_one_rank(model: Path, dataset: Path, layout: str) -> None:
    def evaluate(layout: str) -> tuple[dict, list[torch.Tensor]]:
        file = dataset.with_suffix(".logprobs")
        file.unlink(missing_ok=True)
        report = product.run("eval --threads 1 --json --model", model, "--dataset", dataset, "--logprobs", file, layout)
        lines = file.read_text().splitlines()
        return json.loads(report), [torch.tensor(json.loads(line)["logprobs"]) for line in lines]

    (found_report, found), (right_report, right) = evaluate(layout), evaluate("")
    assert found_report == approx(right_report, rel=1e-5)
    torch.testing.assert_close(found, right, atol=1e-4, rtol=0)


def verifying(model: Path, dataset: Path, *options: object) -> list[object]:
    """`verify` on a step that holds the whole dataset. A new adapter is on all linear modules by default."""
    samples = len(dataset.read_text().splitlines())
    is_chosen = re.search("--tuner (full|indexer)|--adapter|--target-modules", " ".join(map(str, options)))
    targets = "" if is_chosen else "--target-modules all-linear"
    return ["verify --threads 1 --model", model, "--dataset", dataset, "--batch-size", samples, targets, *options]


def problems(report: dict, check: str) -> dict[str, str]:
    """By name, what `verify --json` finds wrong in its "totals", "choices", "gradients" or "updates"."""
    return {row["name"]: row["problem"] for row in report["checks"] if row["check"] == check and row["problem"]}


def verifies(model: Path, dataset: Path, *options: object) -> dict:
    result = product.attempt(*verifying(model, dataset, "--json", *options))
    assert result.stdout, result.stderr
    report = json.loads(result.stdout)
    assert [row for row in report["checks"] if row["problem"]] == []
    assert report["passed"] and result.returncode == 0, result.stderr
    return report
