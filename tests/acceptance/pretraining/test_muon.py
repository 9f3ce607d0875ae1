"""Muon, against Newton-Schulz steps in float64."""

import pytest
import torch

import checks
import layouts
import product
import recipe_losses
import reference
import tiny
from layouts import CP, EP, PP, TP


@pytest.mark.parametrize("split", [False, True])
def test_three_steps_equal_the_reference(tmp_path, glm, split):
    checks.muon_steps(tmp_path, glm, split=split)


def test_each_lora_factor_is_one_matrix(tmp_path, glm):
    adapter = tiny.write_adapter(reference.load(glm), tmp_path / "adapter")
    factors = tiny.read_weights(adapter)
    samples, (_, grads) = reference.without_ties(lambda ss: reference.adapter_gradients(glm, factors, ss), longest=50)
    dataset = tiny.write_dataset(samples, tmp_path / "data.jsonl")
    updates = {name: -0.01 * reference.muon_direction(1.95 * grad) for name, grad in grads.items()}
    for index, layout in enumerate(["", f"--nproc 4 {TP} 2"]):
        out = tmp_path / f"out{index}"
        product.train(glm, dataset, out, "--optimizer muon --learning-rate 0.01 --adapter", adapter, layout)
        checks.assert_moved(factors, tiny.read_weights(out / "final"), updates, tolerance=2e-3)


@pytest.mark.parametrize(
    ("momentum", "options"), [(0.95, ""), (0, "--muon-momentum 0"), (0.5, f"--muon-momentum 0.5 --nproc 4 {TP} 2")]
)
def test_the_momentum_can_be_chosen(tmp_path, llama, dataset, momentum, options):
    adapter = tiny.write_adapter(reference.load(llama), tmp_path / "adapter")
    factors = tiny.read_weights(adapter)
    updates = recipe_losses.muon_updates(llama, factors, tiny.make_samples(0), 0.1, momentum, steps=3)
    muon = "--threads 1 --optimizer muon --learning-rate 0.1 --max-steps 3"
    product.train(llama, dataset, tmp_path / "out", muon, "--adapter", adapter, options)
    checks.assert_moved(factors, tiny.read_weights(tmp_path / "out/final"), updates, tolerance=2e-3)


@pytest.mark.parametrize("layout", [f"--nproc 4 {TP} 2 {CP} 2 {EP} 2 --zero 0", f"--nproc 4 {PP} 2 --zero 3"])
def test_a_hybrid_trains_as_on_one_rank(tmp_path, one_rank, model, layout):
    dataset = layouts.write_samples(tmp_path / "data.jsonl", [40, 33, 25, 9])
    options = "--optimizer muon --learning-rate 0.01 --adam-epsilon 1e-4 --max-steps 1"
    product.train(model("glm5_next"), dataset, tmp_path / "many", layouts.TWO_STEPS, options, layout)
    layouts.assert_same_run(tmp_path / "many", one_rank(model("glm5_next"), dataset, options), model("glm5_next"))


def test_momentum_is_saved_and_resumed(tmp_path, glm, dataset):
    options = "--tuner full --optimizer muon --learning-rate 0.01 --save-steps 1"
    product.train(glm, dataset, tmp_path / "whole", options, "--max-steps 2")
    product.train(glm, dataset, tmp_path / "broken", options)
    product.train(glm, dataset, tmp_path / "broken", options, "--max-steps 2 --resume")
    checks.assert_same_bits(tmp_path / "broken/final", tmp_path / "whole/final")
    state = tiny.read_weights(tmp_path / "whole/checkpoint-1/trainer")
    assert torch.any(state["model.layers.1.self_attn.q_b_proj.weight.momentum"])
    for name in ("model.layers.1.mlp.gate.weight", "lm_head.weight", "model.embed_tokens.weight"):
        assert f"{name}.exp_avg_sq" in state
