"""NoRA: LoRA whose A has columns of unit length."""

import json

import pytest
import torch
from safetensors.torch import save_file

import checks
import product
import recipe_reference
import reference
import tiny
from layouts import EP, TP

RANK = 128
RATE = 0.5


@pytest.fixture(scope="module")
def two_steps(model, tmp_path_factory):
    """An adapter of rank 128 on glm5_next, samples, and its factors after two steps on them."""
    folder = model("glm5_next")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiny, "RANK", RANK)
        patch.setattr(tiny, "ALPHA", RANK)
        adapter = tiny.write_adapter(reference.load(folder), tmp_path_factory.mktemp("nora") / "adapter")
        factors = recipe_reference.with_unit_columns(tiny.read_weights(adapter))
        save_file(factors, adapter / "adapter_model.safetensors")
        steps = reference.without_ties(
            lambda ss: recipe_reference.nora_steps(folder, factors, ss, RATE, steps=2), lengths=[41, 9]
        )
    return adapter, *steps


@pytest.mark.parametrize("layout", ["", "--nproc 3 --zero 3 --recompute layer", f"--nproc 4 {TP} 2"])
def test_steps_through_the_absorbed_matmuls_equal_the_reference(tmp_path, model, two_steps, layout):
    adapter, samples, expected = two_steps
    dataset = tiny.write_dataset(samples, tmp_path / "data.jsonl")
    options = f"--nora on --attention absorbed --optimizer sgd --learning-rate {RATE} --max-steps 2"
    product.train(model("glm5_next"), dataset, tmp_path / "out", options, "--adapter", adapter, layout)
    start = recipe_reference.with_unit_columns(tiny.read_weights(adapter))
    updates = {name: expected[name] - start[name] for name in start}
    assert all(updates[name].any() for name in start if "kv_b_proj" in name)
    checks.assert_moved(start, tiny.read_weights(tmp_path / "out/final"), updates, tolerance=2e-3)


def column_lengths(adapter):
    return torch.cat([t.norm(dim=0) for name, t in tiny.read_weights(adapter).items() if ".lora_A." in name])


def test_the_saved_adapter_is_the_trained_model(tmp_path, glm, dataset):
    """A checkpoint is a plain adapter too, and a run resumed from it repeats every bit."""
    options = f"--nora on --target-modules all-linear,experts --learning-rate 0.01 --save-steps 2 --nproc 2 {EP} 2"
    *_, third = product.train(glm, dataset, tmp_path / "whole", options, "--max-steps 3")
    product.train(glm, dataset, tmp_path / "broken", options, "--max-steps 2")
    for saved in (tmp_path / "broken/final", tmp_path / "whole/checkpoint-2"):
        assert column_lengths(saved).sub(1).abs().max() < 1e-5
        loss = product.report("eval --model", glm, "--adapter", saved, "--dataset", dataset)["loss"]
        assert loss == pytest.approx(third["loss"], rel=1e-4)
    product.train(glm, dataset, tmp_path / "broken", options, "--max-steps 3 --resume")
    checks.assert_same_bits(tmp_path / "broken/final", tmp_path / "whole/final")


def test_init_normalises_once(tmp_path, llama, dataset):
    product.train(llama, dataset, tmp_path / "start", f"--nora init --learning-rate 0 --nproc 4 {TP} 2")
    start = tmp_path / "start/final"
    assert column_lengths(start).sub(1).abs().max() < 1e-5
    config = json.loads((start / "adapter_config.json").read_text())
    assert config["lora_alpha"] == config["r"]

    options = "--optimizer sgd --learning-rate 0.5 --max-steps 3"
    product.train(llama, dataset, tmp_path / "nora", options, "--nora init")
    product.train(llama, dataset, tmp_path / "lora", options, "--adapter", start)
    torch.testing.assert_close(*(tiny.read_weights(tmp_path / run / "final") for run in ("nora", "lora")))
    assert column_lengths(tmp_path / "nora/final").sub(1).abs().max() > 1e-3


def test_a_recipe_may_say_on(tmp_path, llama, dataset):
    """YAML 1.1 reads the word as a boolean."""
    (tmp_path / "recipe.yaml").write_text("nora: on\n")
    product.train(llama, dataset, tmp_path / "out", tmp_path / "recipe.yaml")
    assert column_lengths(tmp_path / "out/final").sub(1).abs().max() < 1e-5


def test_an_adapter_that_was_saved_in_bfloat16_trains_on(tmp_path, llama, dataset):
    product.train(llama, dataset, tmp_path / "first", "--nora on --lora-rank 2 --save-dtype bfloat16")
    assert product.train(llama, dataset, tmp_path / "second", "--nora on --adapter", tmp_path / "first/final")
