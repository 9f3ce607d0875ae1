"""Balancing experts by their routers' biases."""

import pytest
import torch
from pytest import approx

import checks
import product
import recipe_reference
import reference
import tiny
from layouts import CP, EP, PP, TP

RATE = 0.05
BALANCING = f"--tuner full --optimizer sgd --learning-rate 0 --router-bias-rate {RATE}"


@pytest.fixture(scope="module")
def two_steps(model):
    """Samples, the loads of each step on them, and the biases after both."""

    @torch.no_grad()
    def steps(samples):
        truth, history = reference.load(model("glm_moe_dsa")), []
        loads = recipe_reference.count_loads(truth)
        for _ in range(2):
            reference.loss(truth, samples)
            history.append(torch.stack(list(loads.values())).double())
            for name, update in recipe_reference.bias_updates(loads, RATE).items():
                truth.state_dict()[name].add_(update)
                loads[name].zero_()
        return history, {name: truth.state_dict()[name] for name in loads}

    return reference.without_ties(steps, lengths=[41, 7, 20])


@pytest.mark.parametrize(
    "options",
    [
        "--micro-batch-tokens 30 --recompute layer",
        "--nproc 4 --zero 3",  # One rank has no rows.
        f"--nproc 4 {TP} 2 {CP} 2 {EP} 4 --no-sequence-parallel",
        f"--nproc 4 {PP} 2",
    ],
)
def test_each_token_counts_once(tmp_path, glm, two_steps, options):
    samples, (history, biases) = two_steps
    dataset = tiny.write_dataset(samples, tmp_path / "data.jsonl")
    other = tiny.write_dataset([{"input_ids": [5] * 60}], tmp_path / "other.jsonl")
    evaluating = f"--eval-steps 1 --eval-dataset {other}"  # Its tokens must not count.
    steps = product.train(glm, dataset, tmp_path / "out", BALANCING, "--max-steps 2", evaluating, options)
    assert [step["max_expert_load"] for step in steps] == approx(
        [(x.amax(1) / x.mean(1)).max().item() for x in history]
    )
    assert [step["idle_experts"] for step in steps] == [(x == 0).sum().item() for x in history]
    expected = tiny.read_weights(glm) | biases
    torch.testing.assert_close(tiny.read_weights(tmp_path / "out/final"), expected, atol=0, rtol=0)


def test_biases_are_resumed_and_stay_float32(tmp_path, glm, dataset):
    options = f"{BALANCING} --save-steps 1 --dtype bfloat16 --save-dtype bfloat16 --nproc 2"
    product.train(glm, dataset, tmp_path / "whole", options, "--max-steps 2")
    product.train(glm, dataset, tmp_path / "broken", options)
    product.train(glm, dataset, tmp_path / "broken", options, "--max-steps 2 --resume")
    checks.assert_same_bits(tmp_path / "broken/final", tmp_path / "whole/final")
    name = "model.layers.1.mlp.gate.e_score_correction_bias"
    moves = (tiny.read_weights(tmp_path / "whole/final")[name] - tiny.read_weights(glm)[name]) / RATE
    assert moves.any()
    torch.testing.assert_close(moves, moves.round(), atol=1e-4, rtol=0)


def test_a_rate_of_0_only_logs_the_loads(tmp_path, glm, llama, dataset):
    [step] = product.train(glm, dataset, tmp_path / "glm", "--tuner lora --router-bias-rate 0")
    assert step["max_expert_load"] > 1
    [step] = product.train(llama, dataset, tmp_path / "llama", "--tuner full --router-bias-rate 0")
    assert "max_expert_load" not in step


@pytest.mark.parametrize(("family", "tuner", "cause"), [("llama", "full", "no experts"), ("glm5_next", "lora", "full")])
def test_balancing_is_refused_without_experts_or_under_lora(tmp_path, model, dataset, family, tuner, cause):
    words = product.training(model(family), dataset, tmp_path / "out", "--router-bias-rate 0.1 --tuner", tuner)
    assert cause in product.error(*words, status=2)


def test_biases_near_34_choose_the_same_experts_in_bfloat16(tmp_path, glm, dataset):
    """A shift of all biases changes no choice, unless it rounds their differences away."""
    biases = {name: (t * 256).round() / 256 for name, t in tiny.read_weights(glm).items() if "correction_bias" in name}
    near_0, near_34 = (
        tiny.write_variant(glm, tmp_path / str(shift), {name: bias + shift for name, bias in biases.items()})
        for shift in (0, 34)
    )
    found, expected = (product.logprobs(each, dataset, "--dtype bfloat16") for each in (near_34, near_0))
    torch.testing.assert_close(found, expected, atol=0, rtol=0)
