"""What a run tells while it goes: token accuracy, the first evaluation, the progress line and the trackers."""

import json
import re
import shutil

import pytest
import torch
from pytest import approx

import launching
import product
import reference
import tiny
from layouts import TP


def lines_of(output):
    return [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("layout", ["", f"--nproc 4 {TP} 2"])
def test_token_accuracy_is_the_share_of_labels_that_are_the_likeliest_token(tmp_path, llama, layout):
    """Every third label is made the model's own choice, and the others are left to chance."""
    samples, hits = tiny.make_samples(0), []
    for sample in samples:
        choices = reference.load(llama)(torch.tensor([sample["input_ids"]])).logits[0, :-1].argmax(-1).tolist()
        sample["labels"][3::3] = choices[2::3]
        hits += [label == choice for label, choice in zip(sample["labels"][1:], choices, strict=True) if label != -100]
    expected = approx(sum(hits) / len(hits))
    dataset = tiny.write_dataset(samples, tmp_path / "rows.jsonl")

    product.train(llama, dataset, tmp_path / "out", "--eval-dataset", dataset, layout)
    start, step, end = lines_of(tmp_path / "out")
    assert (start["step"], end["step"], step["epoch"]) == (0, 1, 1)
    assert start["eval_loss"] == approx(step["loss"], rel=1e-5)
    assert start["eval_token_accuracy"] == expected
    assert step["token_accuracy"] == expected
    assert product.report("eval --model", llama, "--dataset", dataset, layout)["token_accuracy"] == expected


def test_the_progress_line_has_the_epoch_the_rate_and_the_norm(tmp_path, llama, dataset):
    said = product.messages(*product.training(llama, dataset, tmp_path, "--max-steps 2 --learning-rate 0.003"))
    norm = re.search(r"step 2/2  loss [\d.]+  epoch 2.00  lr 3.0e-03  grad norm ([\d.]+) ", said)[1]
    assert float(norm) == approx(product.steps(tmp_path)[-1]["grad_norm"], rel=0.01)


@pytest.fixture
def offline(monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)


@pytest.mark.usefixtures("offline")
def test_a_tracker_gets_every_step_of_a_run_and_of_its_resume(tmp_path, llama, dataset):
    output = tmp_path / "out"
    product.train(llama, dataset, output, "--max-steps 2 --save-last --report-to mlflow --eval-dataset", dataset)
    shutil.rmtree(output / "final")
    said = product.messages(*product.training(llama, dataset, output, "--max-steps 4 --resume"))
    assert "mlflow: " in said
    assert "has failed" not in said
    [losses] = (output / "trackers/mlflow").glob("**/metrics/train/loss")
    logged = [(int(row.split()[2]), float(row.split()[1])) for row in losses.read_text().splitlines()]
    assert logged == [(step["step"], approx(step["loss"])) for step in product.steps(output)]


@pytest.mark.usefixtures("offline")
def test_a_killed_run_is_closed_as_failed(tmp_path, llama, dataset):
    folder, failed = tmp_path / "out/trackers/mlflow", "status: 4"
    words = product.training(llama, dataset, tmp_path / "out", "--max-steps 100000 --report-to mlflow")
    with launching.start(tmp_path, [product.command(*words)]) as run:
        launching.wait_for(lambda: list(folder.glob("**/metrics/train/loss")), "a tracked step")
        run.processes[0].kill()
    launching.wait_for(lambda: any(failed in meta.read_text() for meta in folder.glob("*/*/meta.yaml")), "its end")


@pytest.mark.parametrize("client", ["raise ImportError('no wandb here')", "import os; os.abort()"])
def test_a_tracker_that_fails_is_one_warning(tmp_path, llama, dataset, monkeypatch, client):
    (tmp_path / "wandb.py").write_text(client)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    said = product.messages(*product.training(llama, dataset, tmp_path / "out", "--max-steps 3 --report-to wandb"))
    assert said.count("warning: --report-to wandb has failed") == 1
    assert len(product.steps(tmp_path / "out")) == 3


def test_an_unknown_tracker_is_refused(tmp_path, llama, dataset):
    assert "wandb" in product.error(*product.training(llama, dataset, tmp_path, "--report-to wanbd"), status=2)
