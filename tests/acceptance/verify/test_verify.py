"""`verify` passes what is right, with tolerances that mean something, and says what it could not try."""

import random

import pytest

import layouts
import product
import tiny
from layouts import CP, EP, PP, TP

# Seven layouts and three tuners, so that no two of the twenty seeds have the same pair.
LAYOUTS = [
    "--attention absorbed",
    f"--nproc 2 {TP} 2",
    f"--nproc 2 {CP} 2 --recompute layer",
    f"--nproc 2 {PP} 2 --micro-batch-tokens 40",
    f"--nproc 2 {EP} 2 --zero 0",
    "--nproc 2 --zero 3 --micro-batch-tokens 40",
    f"--nproc 2 {TP} 2 --no-sequence-parallel {EP} 2",
]
TUNERS = ["--tuner lora", "--tuner full", "--tuner lora --lora-rank 2 --target-modules all-linear,experts"]


@pytest.mark.parametrize("seed", range(20))
def test_no_false_alarm_in_either_precision(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(tiny, "SEED", seed)
    model = tiny.write_model("glm_moe_dsa", tmp_path / "model")
    draw = random.Random(seed)
    lengths = [draw.randint(20, 70), *(draw.randint(2, 30) for _ in range(draw.randint(0, 3)))]
    dataset = layouts.write_samples(tmp_path / "data.jsonl", lengths, seed=seed)
    options = LAYOUTS[seed % len(LAYOUTS)], TUNERS[seed % len(TUNERS)], "--seed", seed

    # The widest tolerances still catch an error of a thousandth in float32, and a halved gradient in bfloat16.
    for dtype, widest in {"float32": 1e-3, "bfloat16": 0.5}.items():
        report = layouts.verifies(model, dataset, *options, "--dtype", dtype)
        dense = [row for row in report["checks"] if row["check"] == "gradients" and ".experts." not in row["name"]]
        assert max(row["tolerance"] for row in dense) < widest, dtype


def test_every_trained_tensor_is_checked(glm, dataset):
    report = layouts.verifies(glm, dataset, "--tuner full")
    trained = {name for name in tiny.read_weights(glm) if ".indexer." not in name and "e_score" not in name}
    for check in ("gradients", "updates"):
        assert {row["name"].split(" (")[0] for row in report["checks"] if row["check"] == check} == trained


def test_it_takes_a_training_command_and_verifies_its_first_step(tmp_path, glm, dataset):
    options = "--threads 1 --tuner full --shuffle --seed 5 --batch-size 2"
    report = layouts.verifies(glm, dataset, options, "--output-dir", tmp_path / "out")
    assert not (tmp_path / "out").exists()
    [step] = product.train(glm, dataset, tmp_path / "out", options)
    assert report["loss"] == step["loss"]


def test_a_cut_model_names_the_kinds_of_layer_that_it_lost(glm, dataset):
    experts, shared = layouts.verifies(glm, dataset, "--layers 1")["not_exercised"]
    assert "expert" in experts and experts.endswith("--layers 2")
    assert "selection" in shared and shared.endswith("--layers 3")
    assert layouts.verifies(glm, dataset, "--layers 3")["not_exercised"] == []


def test_short_samples_are_said_to_leave_the_indexer_untried(tmp_path, glm):
    dataset = layouts.write_samples(tmp_path / "short.jsonl", [16, 9])
    text = product.run(*layouts.verifying(glm, dataset))
    [gap] = [line for line in text.splitlines() if line.startswith("Not exercised")]
    assert "16 tokens" in gap and "index_topk is 16" in gap


def test_a_step_without_labels_is_passed_over_and_data_without_any_is_refused(tmp_path, glm):
    dataset = layouts.write_samples(tmp_path / "some.jsonl", [9, 20], unlabelled=(0,))
    assert "Step 2" in product.messages(*layouts.verifying(glm, dataset, "--batch-size 1 --no-shuffle"))
    dataset = layouts.write_samples(tmp_path / "none.jsonl", [9, 20], unlabelled=(0, 1))
    product.refuses(*layouts.verifying(glm, dataset), naming=["carries loss"])
    layouts.verifies(glm, dataset, "--tuner indexer")


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("family", ["glm_moe_dsa", "glm5_next"])
def test_no_false_alarm_at_rank_1(tmp_path, model, family, seed):
    dataset = layouts.write_samples(tmp_path / "data.jsonl", [5, 3 + seed], seed=seed)
    layouts.verifies(model(family), dataset, "--lora-rank 1 --target-modules all-linear,experts --seed", seed)


def test_a_step_that_cannot_try_attention_is_refused_and_not_called_wrong(tmp_path, glm):
    dataset = layouts.write_samples(tmp_path / "pairs.jsonl", [2, 2])
    product.refuses(*layouts.verifying(glm, dataset), naming=["cannot try attention"])
