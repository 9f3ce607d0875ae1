"""Batches, budgets and mixtures that count tokens."""

import itertools
import signal
import subprocess
import time

import pytest
import torch

import product
import tiny


def rows(path, lengths):
    return tiny.write_dataset([{"input_ids": [7 + (n + i) % 9 for i in range(n)]} for n in lengths], path)


def train(model, output, *options):
    product.run("train --model", model, "--output-dir", output, *options)
    return product.steps(output)


@pytest.mark.parametrize("layout", ["", "--nproc 2"])
def test_step_takes_whole_samples_that_fit_and_the_run_ends_at_its_budget(tmp_path, glm, layout):
    data = rows(tmp_path / "rows.jsonl", (30, 15, 10, 80, 20, 20, 20, 20))
    options = "--no-shuffle --batch-tokens 50 --max-tokens 170 --lr-scheduler linear --learning-rate 0.004"
    steps = train(glm, tmp_path / "out", "--dataset", data, options, layout)
    assert [step["tokens"] for step in steps] == [45, 10, 80, 40]
    assert [step["total_tokens"] for step in steps] == [45, 55, 135, 175]
    assert [step["learning_rate"] for step in steps] == pytest.approx([0.004, 0.003, 0.002, 0.001])


def test_epoch_of_token_batches_takes_each_sample_once(tmp_path, llama):
    lengths = range(5, 30)
    steps = train(llama, tmp_path / "out", "--batch-tokens 64 --dataset", rows(tmp_path / "rows.jsonl", lengths))
    assert steps[-1]["total_tokens"] == sum(lengths)


def test_batch_grows_evenly_with_the_tokens_so_far(tmp_path, llama):
    options = "--batch-tokens 100 --batch-ramp 20:400 --max-tokens 700"
    steps = train(llama, tmp_path / "out", options, "--dataset", rows(tmp_path / "rows.jsonl", [5] * 7))
    for step in steps:
        room = min(20 + 80 * (step["total_tokens"] - step["tokens"]) / 400, 100)
        assert step["tokens"] == room // 5 * 5


def mixture(tmp_path):
    return [
        "--dataset",
        rows(tmp_path / "a.jsonl", range(3, 9)),
        "--dataset",
        rows(tmp_path / "b.jsonl", range(20, 30)),
    ]


def test_weights_in_tokens_hold_whatever_the_lengths_and_move_between_their_points(tmp_path, llama):
    weights = "--token-weights 2000:3,1 --token-weights 4000:0,1"
    steps = train(llama, tmp_path / "out", *mixture(tmp_path), weights, "--batch-tokens 200 --max-tokens 5000")
    due = 0.0
    for step in steps:
        before = step["total_tokens"] - step["tokens"]
        due += step["tokens"] * 0.75 * min(1, max(0, (4000 - before) / 2000))
        of_a, of_b = step["tokens_by_dataset"].values()
        assert of_a + of_b == step["total_tokens"]
        assert abs(of_a - due) < 30  # The longest sample.
    assert "Tokens taken from each dataset" in (tmp_path / "out/report.html").read_text()


def test_run_that_is_killed_in_a_ramp_and_a_changing_mixture_resumes_to_the_same_bits(tmp_path, llama):
    moving = "--token-weights 0:9,1 --token-weights 9000:1,9 --batch-tokens 150 --batch-ramp 30:9000"
    options = [*mixture(tmp_path), moving, "--max-tokens 6000 --tuner full --save-steps 3 --keep-checkpoints 2"]
    whole = train(llama, tmp_path / "whole", *options)
    command = product.command("train --resume --model", llama, "--output-dir", tmp_path / "cut", *options)
    for reached in (8, 40):
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as run:
            while len(product.steps(tmp_path / "cut")) < reached and run.poll() is None:
                time.sleep(0.002)
            run.kill()
        assert run.returncode == -signal.SIGKILL
    resumed = train(llama, tmp_path / "cut", "--resume", *options)
    for found, wanted in itertools.zip_longest(resumed, whole):
        assert [found[key] for key in ("loss", "tokens_by_dataset")] == [wanted["loss"], wanted["tokens_by_dataset"]]
    found, wanted = (tiny.read_weights(tmp_path / name / "final") for name in ("cut", "whole"))
    torch.testing.assert_close(found, wanted, atol=0, rtol=0)


def test_recipe_may_list_the_weights_and_a_flag_sets_its_rival_aside(tmp_path, llama):
    (tmp_path / "recipe.yaml").write_text("token-weights: [1, 0]\nbatch-tokens: 100\nmax-tokens: 1e6\n")
    [step] = train(
        llama, tmp_path / "out", tmp_path / "recipe.yaml", *mixture(tmp_path), "--batch-size 6 --max-steps 1"
    )
    assert list(step["tokens_by_dataset"].values()) == [sum(range(3, 9)), 0]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--batch-ramp 10:100", "--batch-tokens"),
        ("--batch-tokens 50 --batch-ramp 10", "4096:1e8"),
        ("--batch-tokens 50 --batch-ramp 60:100", "more than --batch-tokens"),
        ("--token-weights 1,2,3", "3 weights for 2 datasets"),
        ("--token-weights 0,0", "above 0"),
        ("--token-weights 1,-1", "a weight of"),
        ("--token-weights 1,2 --token-weights 2,1", "count of tokens"),
        ("--token-weights 1,2 --dataset-weights 1,2", "Choose one"),
        ("--max-tokens 1e15", "limit"),
    ],
)
def test_mistakes_are_refused(tmp_path, llama, options, cause):
    command = ["train --model", llama, "--output-dir", tmp_path / "out", *mixture(tmp_path)]
    assert cause in product.error(*command, options, status=2)
