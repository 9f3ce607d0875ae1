"""bfloat16 runs. Their rounding turns many top-k choices, so only a model with no choice to make is held tightly."""

import pytest
import torch
from pytest import approx

import checks
import product
import reference
import tiny

families = pytest.mark.parametrize("family", ["glm_moe_dsa", "glm5_next", "llama"])


def step_and_truth(work, model, loss_tolerance):
    """The gradients of one bfloat16 step, and those of float32."""
    samples, (loss, grads) = reference.without_ties(lambda ss: reference.full_gradients(model, ss))
    [step] = product.train(
        model,
        tiny.write_dataset(samples, work / "data.jsonl"),
        work / "out",
        "--dtype bfloat16 --tuner full --optimizer sgd --learning-rate",
        checks.RATE,
    )
    assert step["loss"] == approx(loss, rel=loss_tolerance)
    before, after = tiny.read_weights(model), tiny.read_weights(work / "out/final")
    return {name: (before[name] - after[name]) / checks.RATE for name in grads}, grads


@families
def test_gradient_points_the_same_way(tmp_path, model, family):
    found, expected = map(checks.flat, step_and_truth(tmp_path, model(family), loss_tolerance=0.05))
    assert torch.cosine_similarity(found, expected, dim=0) > 0.5


@families
def test_every_matrix_gets_its_gradient(tmp_path, family):
    model = tiny.write_model(family, tmp_path / "model", **tiny.NO_CHOICE)
    found, expected = step_and_truth(tmp_path, model, loss_tolerance=0.005)
    for name, grad in expected.items():
        assert grad.ndim < 2 or (found[name] - grad).norm() < 0.5 * grad.norm(), name


def test_adapter_updates_are_kept_in_float32(tmp_path, glm, dataset):
    adapter = tiny.write_adapter(reference.load(glm), tmp_path / "adapter")
    product.train(
        glm,
        dataset,
        tmp_path / "out",
        "--tuner lora --adapter",
        adapter,
        "--dtype bfloat16 --attention absorbed --optimizer adamw --learning-rate 1e-6",
    )
    before, after = tiny.read_weights(adapter), tiny.read_weights(tmp_path / "out/final")
    for name in before:
        assert (after[name] - before[name]).abs().max().item() == approx(1e-6, rel=0.1), name


@pytest.mark.parametrize("attention", ["absorbed", "expanded"])
def test_adapter_is_not_rounded_into_the_base(tmp_path, attention):
    """The value rows are +128 and -128 on pairs of equal latent channels, which cancel exactly.

    So all that attention passes on comes from the adapter, and W + BA in bfloat16 would lose it.
    """
    source = tiny.write_model("glm_moe_dsa", tmp_path / "source", kv_lora_rank=32, **tiny.NO_CHOICE)
    weights, config = {n: t.clone() for n, t in tiny.read_weights(source).items()}, tiny.read_config(source)
    for name, weight in weights.items():
        if ".kv_a_" in name:
            weight[1:32:2] = weight[0:32:2]
        elif ".kv_b_proj" in name:
            heads = weight.unflatten(0, (config["num_attention_heads"], -1))
            heads[:, config["qk_nope_head_dim"] :] = torch.tensor([128.0, -128.0]).repeat(16)
    model = tiny.write_weights(tmp_path / "model", weights, config)
    adapter = tiny.write_adapter(reference.load(model), tmp_path / "adapter", targets=("kv_b_proj",))
    truths = reference.load(model), reference.attach(reference.load(model), tiny.read_weights(adapter))
    with torch.no_grad():
        [sample, *_], (without, adapted) = reference.without_ties(
            lambda ss: [reference.logprobs(truth, ss[0]) for truth in truths]
        )
    helped = adapted > without  # Only these tokens carry loss, so that the adapter's effect does not average out.
    sample["labels"] = [-100, *torch.tensor(sample["input_ids"][1:]).masked_fill(~helped, -100).tolist()]
    [step] = product.train(
        model,
        tiny.write_dataset([sample], tmp_path / "data.jsonl"),
        tmp_path / "out",
        "--dtype bfloat16 --learning-rate 0 --adapter",
        adapter,
        "--attention",
        attention,
    )
    assert step["loss"] == approx(-adapted[helped].mean().item(), abs=0.2 * (adapted - without)[helped].mean().item())
