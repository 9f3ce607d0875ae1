"""Evaluation, pruning, stopping, and what a run survives."""

import json
import os
import random
import resource
import shutil
import signal
import subprocess
import time

import pytest
from pytest import approx

import checks
import files
import launching
import product
import tiny

OPTIONS = "--threads 1 --tuner full --learning-rate 0.03 --batch-size 3 --shuffle --max-steps 12"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """One set to train on, and one to evaluate on."""
    work = tmp_path_factory.mktemp("data")
    samples = [tiny.make_samples(seed, lengths=[9, 20, 5, 14, 11, 7, 16, 8]) for seed in (0, 1)]
    return [tiny.write_dataset(each, work / f"{name}.jsonl") for each, name in zip(samples, ["a", "dev"], strict=True)]


@pytest.fixture(scope="module")
def training(model, data):
    return lambda output, *options: product.training(model("llama"), data[0], output, OPTIONS, *options)


@pytest.fixture(scope="module")
def careful(training, data):
    options = "--eval-steps 2 --save-steps 3 --keep-checkpoints 2 --keep-best --eval-dataset"
    return lambda output, *more: training(output, options, data[1], "--eval-dataset", f"seen={data[0]}", *more)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, careful):
    output = tmp_path_factory.mktemp("unbroken")
    product.run(*careful(output))
    return output


def lines(output) -> list[dict]:
    """Without what differs from start to start."""
    rows = map(json.loads, (output / "metrics.jsonl").read_text().splitlines())
    return [
        {key: row[key] for key in row.keys() - {"step_seconds", "peak_memory_bytes", "peak_device_memory_bytes"}}
        for row in rows
    ]


def evaluations(output, name) -> dict[int, float]:
    return {line["step"]: line["eval_loss"] for line in lines(output) if line.get("eval_set") == name}


def names(output) -> set[str]:
    return {entry.name for entry in output.iterdir()}


def test_evaluation_equals_eval_and_leaves_the_training_alone(tmp_path, training, data, unbroken):
    assert list(evaluations(unbroken, "dev")) == list(evaluations(unbroken, "seen")) == [0, 2, 4, 6, 8, 10, 12]
    loss = product.report("eval --model", unbroken / "final", "--dataset", data[1])["loss"]
    assert evaluations(unbroken, "dev")[12] == approx(loss, rel=1e-5)
    product.run(*training(tmp_path))
    checks.assert_same_bits(tmp_path / "final", unbroken / "final")


def test_the_newest_checkpoints_and_the_best_are_kept(unbroken):
    losses = evaluations(unbroken, "dev")
    best = min(losses.keys() - {0}, key=losses.get)  # The start is no checkpoint.
    assert best < 9, "the run should overfit, so that the best is not among the newest"
    assert {name for name in names(unbroken) if "checkpoint" in name} == {f"checkpoint-{n}" for n in (best, 9, 12)}
    assert str((unbroken / "best").readlink()) == f"checkpoint-{best}"


def test_a_held_out_share_is_never_trained_on_and_eval_finds_it_again(tmp_path, llama):
    """A sample is known by its length."""
    dataset = tiny.write_dataset([{"input_ids": [5] * length} for length in range(2, 42)], tmp_path / "d.jsonl")
    product.run(
        "train --batch-size 1 --eval-share 0.2 --model", llama, "--dataset", dataset, "--output-dir", tmp_path / "out"
    )
    adapter = ["--adapter", tmp_path / "out/final"]
    held_out = product.logprobs(llama, dataset, "--eval-share 0.2", *adapter)
    assert 6 <= len(held_out) <= 10
    seen = [step["tokens"] for step in product.steps(tmp_path / "out")]
    assert sorted(seen + [len(each) + 1 for each in held_out]) == list(range(2, 42))
    loss = -sum(each.sum().item() for each in held_out) / sum(map(len, held_out))
    assert evaluations(tmp_path / "out", "held-out")[len(seen)] == approx(loss, rel=1e-5)


@pytest.mark.parametrize("option", ["--keep-best", "--eval-steps 2", "--time-limit 10:00", "--time-limit 60"])
def test_unclear_option_is_refused(tmp_path, training, option):
    assert option.split()[0] in product.error(*training(tmp_path, option), status=2)


def test_time_limit_stops_after_a_save_and_one_line_serves_every_start(tmp_path, careful, unbroken):
    line = careful(tmp_path, "--resume --json --max-steps 3 --time-limit 0.001s")
    starts = [product.attempt(*line) for _ in range(4)]
    assert [start.returncode for start in starts] == [product.STOPPED, product.STOPPED, 0, 0]
    assert [json.loads(start.stdout)["finished"] for start in starts] == [False, False, True, True]
    assert json.loads(starts[0].stdout)["output"] == str(tmp_path / "checkpoint-1")
    assert [step["loss"] for step in product.steps(tmp_path)] == [step["loss"] for step in product.steps(unbroken)[:3]]


@pytest.mark.parametrize(
    ("ranks", "victim", "number"), [(1, None, signal.SIGINT), (2, 1, signal.SIGTERM), (2, None, signal.SIGUSR1)]
)
def test_a_signal_to_any_process_starts_one_agreed_save(tmp_path, careful, unbroken, ranks, victim, number):
    output = tmp_path / "out"
    endless = careful(output, "--max-steps 1000000 --save-steps 0 --no-keep-best --nproc", ranks)
    with launching.start(tmp_path, [product.command(*endless)]) as run:
        launching.wait_for(lambda: len(product.steps(output)) >= 2, "two steps")
        os.kill(run.processes[0].pid if victim is None else run.ranks()[victim], number)
        assert run.statuses() == [product.STOPPED], run.log.read_text()
    step = len(product.steps(output))
    assert f"Stopping on {number.name}, after step {step}." in run.log.read_text()
    assert {name for name in names(output) if "checkpoint" in name or name == "final"} == {f"checkpoint-{step}"}
    assert evaluations(output, "dev")[2] == approx(evaluations(unbroken, "dev")[2], rel=1e-3)
    assert f"Resuming after step {step}" in product.messages(*careful(output, "--resume --max-steps", step + 1))


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_run_saves_when_the_reader_of_its_log_has_gone(tmp_path, training, ranks):
    """As under `2>&1 | tee`, which the same Ctrl-C ends first."""
    endless = product.command(*training(tmp_path, "--max-steps 1000000 --save-steps 0 --nproc", ranks))
    with subprocess.Popen(endless, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as run:
        try:
            launching.wait_for(lambda: len(product.steps(tmp_path)) >= 2, "two steps")
            run.stdout.close()
            run.send_signal(signal.SIGINT)
            assert run.wait(launching.PATIENCE) == 1, "its result could not be printed"
        finally:
            run.kill()
    step = len(product.steps(tmp_path))
    assert f"Resuming after step {step}" in product.messages(*training(tmp_path, "--resume --max-steps", step + 1))


def test_a_save_that_finds_no_room_loses_nothing(tmp_path, careful, unbroken):
    output = shutil.copytree(unbroken, tmp_path / "out", symlinks=True)
    extension = careful(output, "--resume --max-steps 15")
    failed = subprocess.run(
        product.command(*extension),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000)),
        capture_output=True,
        text=True,
        timeout=product.TIMEOUT,
        check=False,
    )
    assert failed.returncode == 1
    assert "cannot save" in failed.stderr and "--resume" in failed.stderr
    assert names(output) == names(unbroken)
    assert files.contents(output / "checkpoint-12") == files.contents(unbroken / "checkpoint-12")
    assert "Resuming after step 12" in product.messages(*extension)


@pytest.mark.parametrize("name", ["model.safetensors", "trainer/optimizer.safetensors", "trainer/state.json"])
def test_one_changed_bit_in_a_checkpoint_is_named_with_the_way_on(tmp_path, careful, unbroken, name):
    output = shutil.copytree(unbroken, tmp_path / "out", symlinks=True)
    shutil.rmtree(output / "final")
    file = output / "checkpoint-12" / name
    content = bytearray(file.read_bytes())
    content[-2] ^= 1
    file.write_bytes(content)
    message = product.error(*careful(output, "--resume"))
    assert str(file) in message and "move it out" in message
    (output / "checkpoint-12").rename(tmp_path / "damaged")
    product.run(*careful(output, "--resume"))
    checks.assert_same_bits(output / "final", unbroken / "final")


def test_fifty_kills_end_in_the_bits_of_the_unbroken_run(tmp_path, careful):
    """A kill comes at a random time after a start has logged its first step, or after a save has begun."""
    options = "--resume --max-steps 300 --learning-rate 0.003 --eval-steps 7"
    whole, output = tmp_path / "whole", tmp_path / "killed"
    product.run(*careful(whole, options))
    step_seconds = sorted(step["step_seconds"] for step in product.steps(whole))[150]
    chance, saves_cut = random.Random(0), 0
    for kill in range(50):
        earlier = set(output.glob("tensorboard/*"))
        with launching.start(tmp_path, [product.command(*careful(output, options))]) as run:
            launching.wait_for(lambda earlier=earlier: set(output.glob("tensorboard/*")) > earlier, "a step")
            if kill % 2 == 1:
                launching.wait_for(lambda: any(output.glob(".checkpoint-*")), "a save")
            time.sleep(chance.uniform(0, step_seconds * (1 if kill % 2 == 1 else 6)))
            run.processes[0].kill()
            assert run.statuses() == [-signal.SIGKILL], run.log.read_text()
        saves_cut += any(output.glob(".checkpoint-*"))
    assert saves_cut >= 5
    product.run(*careful(output, options))
    assert lines(output) == lines(whole)
    assert names(output) == names(whole)
    for folder in ("final", "best", "checkpoint-300"):
        assert files.contents(output / folder) == files.contents(whole / folder)


@pytest.mark.parametrize(
    "options",
    ["--tuner full", "--tuner full --save-dtype fp8 --nproc 2 --zero 3", "--save-dtype bfloat16 --keep-best"],
)
def test_the_last_evaluation_is_that_of_the_saved_files(tmp_path, llama, data, options):
    product.run("export --save-dtype bfloat16 --model", llama, "--output-dir", base := tmp_path / "base")
    inputs = "--model", base, "--dataset", data[0], "--eval-dataset", data[1], "--max-steps 4 --eval-steps 2"
    product.run("train --learning-rate 0.003", *inputs, options, "--output-dir", output := tmp_path / "out")
    result = ("--model", output / "final") if "full" in options else ("--model", base, "--adapter", output / "final")
    assert [line["step"] for line in lines(output) if "eval_set" in line] == [0, 2, 4]
    loss = product.report("eval", *result, "--dataset", data[1])["loss"]
    assert evaluations(output, "dev")[4] == approx(loss, rel=1e-6)


def test_an_indexer_warm_up_is_ranked_by_the_indexers_loss(tmp_path, glm, data):
    warming = "--tuner indexer --dense-warmup --max-steps 4"
    product.train(glm, data[0], tmp_path / "out", warming, "--eval-steps 1 --keep-best --eval-dataset", data[0])
    objectives = [line["eval_objective"] for line in lines(tmp_path / "out") if "eval_set" in line and line["step"]]
    assert objectives[:3] == approx([step["loss"] for step in product.steps(tmp_path / "out")[1:]], rel=1e-5)
    assert len(objectives) == 4 and objectives[3] == min(objectives)
    assert (tmp_path / "out/best").readlink().name == "checkpoint-4"
    product.train(glm, data[0], tmp_path / "plain", warming)
    checks.assert_same_bits(tmp_path / "out/final", tmp_path / "plain/final")
