"""Layouts combine with the other options of training, none of which may change the result."""

import os
import sys

import pytest
import torch

import checks
import files
import layouts
import product
import tiny
from layouts import CP, EP, PP, TP, TWO_STEPS


@pytest.fixture
def samples(tmp_path):
    return layouts.write_samples(tmp_path / "data.jsonl", [24, 24, 24, 24, 37, 5])


@pytest.mark.parametrize("zero", [0, 1, 3])
def test_each_zero_level_sums_micro_batches_and_clips_by_one_norm(tmp_path, one_rank, glm, samples, zero):
    layout = f"--nproc 4 {TP} 2 {EP} 2 --zero {zero} --micro-batch-tokens 30"
    options = "--max-grad-norm 0.5 --learning-rate 0.5"
    product.train(glm, samples, tmp_path / "many", TWO_STEPS, options, layout)
    layouts.assert_same_run(tmp_path / "many", one_rank(glm, samples, options), glm)
    assert all(step["grad_norm"] > 1 for step in product.steps(tmp_path / "many")), "the clip did not bite"


@pytest.mark.parametrize(
    "options",
    [
        pytest.param(f"--nproc 3 {PP} 3 --recompute layer --micro-batch-tokens 24", id="equal-micro-batches-in-flight"),
        pytest.param(f"--nproc 4 {TP} 2 {CP} 2 --kernels reference --attention absorbed", id="reference-kernels"),
        pytest.param(f"--nproc 4 {TP} 2 {PP} 2 {EP} 2 --dtype bfloat16 --tuner full", id="bfloat16"),
        pytest.param(f"--nproc 4 {TP} 2 {EP} 2 --zero 3 --target-modules all-linear,experts", id="adapted-experts"),
        pytest.param(f"--nproc 4 {CP} 2 {PP} 2 --zero 3 --recompute layer --index-pattern FSSSS", id="one-indexer"),
    ],
)
def test_every_gradient_and_update_equals_the_plain_step(glm, samples, options):
    layouts.verifies(glm, samples, options)


@pytest.mark.parametrize(
    "options",
    [
        pytest.param(f"--nproc 3 {TP} 3 --attention absorbed", id="slices"),
        pytest.param(f"--nproc 4 {TP} 2 {EP} 2 --zero 3 --target-modules all-linear,experts", id="shards"),
        pytest.param(f"--nproc 2 {TP} 2 --tuner full --dtype bfloat16", id="full"),
    ],
)
def test_an_fp8_base_is_cut_inside_its_blocks(tmp_path, glm, samples, options):
    layouts.verifies(tiny.write_fp8(glm, tmp_path / "fp8", block=48), samples, options)


def test_an_adapter_is_saved_from_every_stage_and_every_ranks_experts(tmp_path, glm, samples):
    options = TWO_STEPS, "--tuner lora --lora-rank 3 --target-modules all-linear,experts"
    product.train(glm, samples, tmp_path / "start", *options, "--learning-rate 0")
    product.train(glm, samples, tmp_path / "one", *options)
    product.train(glm, samples, tmp_path / "many", *options, f"--nproc 4 {PP} 2 {TP} 2 {EP} 2")
    layouts.assert_same_run(tmp_path / "many", tmp_path / "one", tmp_path / "start/final")


def test_conversations_are_tokenized_once_for_the_machine(tmp_path, monkeypatch):
    model = tmp_path / "model"
    product.run("init --config", files.TINY_GLM / "config.json", "--output-dir", model)
    python = tmp_path / "counting-python"
    python.write_text(f'#!/bin/sh\necho "$RANK" >> "{tmp_path}/workers"\nexec "{sys.executable}" "$@"\n')
    python.chmod(0o755)
    monkeypatch.setenv("GLOAM_PYTHON", os.fspath(python))
    monkeypatch.setenv("GLOAM_CACHE", os.fspath(tmp_path / "cache"))

    options = TWO_STEPS, "--batch-size 3"
    product.train(model, files.CONVERSATIONS, tmp_path / "many", *options, "--nproc 3")
    assert (tmp_path / "workers").read_text() == "0\n"
    product.train(model, files.CONVERSATIONS, tmp_path / "one", *options)
    layouts.assert_same_run(tmp_path / "many", tmp_path / "one", model)


def test_exactly_tied_scores_go_backward_as_they_went_forward(tmp_path, glm, samples):
    """Every score is the same. Biases that fall with the index choose the same experts without a tie."""
    weights = tiny.read_weights(glm)
    zeros = {name: 0 * tensor for name, tensor in weights.items() if ".mlp.gate." in name or "weights_proj" in name}
    ranking = {name: -torch.arange(len(zeros[name])) / 64 for name in zeros if name.endswith("correction_bias")}
    tied = tiny.write_variant(glm, tmp_path / "tied", zeros)
    ranked = tiny.write_variant(glm, tmp_path / "ranked", zeros | ranking)
    step = TWO_STEPS, "--max-steps 1"
    product.train(ranked, samples, tmp_path / "one", *step, "--kernels reference --micro-batch-tokens 1")
    product.train(tied, samples, tmp_path / "many", *step, f"--nproc 2 {EP} 2 {CP} 2 --recompute layer")
    after = tiny.read_weights(tmp_path / "one/final")
    updates = {name: after[name] - old for name, old in tiny.read_weights(ranked).items() if name not in ranking}
    checks.assert_moved(tiny.read_weights(tied), tiny.read_weights(tmp_path / "many/final"), updates, tolerance=2e-3)
