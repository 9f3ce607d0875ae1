"""The main job: fine-tuning GLM-5.2, with IndexShare and pruned indexers."""

import peft
import pytest
import torch

import checks
import layouts
import product
import reference
import tiny

EXECUTION = [
    "",
    "--micro-batch-tokens 1",
    "--micro-batch-tokens 150",
    "--recompute none",
    "--recompute layer",
    "--attention absorbed",
    "--attention expanded",
    "--kernels reference",
    "--threads 1",
]


@pytest.mark.parametrize("options", ["--micro-batch-tokens 1", "--kernels reference"])
def test_logprobs_are_those_of_transformers(tmp_path, glm, options):
    """handoff/test_handoff.py has the case with no option."""
    checks.logprobs_match(tmp_path, glm, reference.load(glm), options)


@pytest.mark.parametrize("options", EXECUTION)
def test_a_lora_step_has_transformers_gradients(tmp_path, glm, options):
    checks.lora_step(tmp_path, glm, options)


@pytest.mark.parametrize("options", EXECUTION)
def test_a_full_step_has_transformers_gradients(tmp_path, glm, options):
    checks.full_step(tmp_path, glm, options)


def test_latent_norms_take_the_configs_epsilon(tmp_path):
    model = tiny.write_model("glm_moe_dsa", tmp_path / "model", rms_norm_eps=0.05)
    checks.logprobs_match(tmp_path, model, reference.load(model))


def test_adamw_steps_as_in_torch(tmp_path, glm):
    checks.adamw_steps(tmp_path, glm)


def test_fresh_adapter_trains_key_and_value_rows_and_loads_in_peft(tmp_path, glm, dataset):
    base = {file.name: file.read_bytes() for file in glm.iterdir()}
    steps = product.train(
        glm,
        dataset,
        tmp_path / "out",
        "--tuner lora --lora-rank 4 --lora-alpha 8",
        "--target-modules kv_b_proj,o_proj --attention absorbed --learning-rate 0.01 --max-steps 4",
    )
    assert steps[-1]["loss"] < steps[0]["loss"]
    assert base == {file.name: file.read_bytes() for file in glm.iterdir()}
    adapter, config = tmp_path / "out/final", tiny.read_config(glm)
    factors = [b for name, b in tiny.read_weights(adapter).items() if name.endswith("kv_b_proj.lora_B.weight")]
    assert len(factors) == config["num_hidden_layers"]
    assert all((b.abs().sum(1) > 0).all() for b in factors)
    checks.logprobs_match(
        tmp_path, glm, peft.PeftModel.from_pretrained(reference.load(glm), adapter), "--adapter", adapter
    )


def test_all_linear_is_the_linear_layers_outside_indexers_and_head(tmp_path, glm, dataset):
    product.train(glm, dataset, tmp_path / "out", "--learning-rate 0.01 --target-modules all-linear")
    adapter, truth = tmp_path / "out/final", reference.load(glm)
    linear = [name for name, m in truth.named_modules() if isinstance(m, torch.nn.Linear) and ".indexer." not in name]
    assert tiny.read_weights(adapter).keys() == {
        f"base_model.model.{name}.lora_{factor}.weight" for name in linear if name != "lm_head" for factor in "AB"
    }
    checks.logprobs_match(tmp_path, glm, peft.PeftModel.from_pretrained(truth, adapter), "--adapter", adapter)


def test_the_same_run_gives_the_same_bits(tmp_path, glm, dataset):
    for output in "ab":
        product.train(glm, dataset, tmp_path / output, "--tuner full --learning-rate 0.01 --max-steps 3 --threads 2")
    first, second = (tiny.read_weights(tmp_path / output / "final") for output in "ab")
    torch.testing.assert_close(first, second, atol=0, rtol=0)


def test_experts_take_a_long_micro_batch_in_parts(tmp_path, glm):
    dataset = layouts.write_samples(tmp_path / "samples.jsonl", [15] * 2200)
    for tokens in (4096, 40_000):
        options = layouts.TWO_STEPS, "--max-steps 1 --layers 2 --micro-batch-tokens", tokens
        product.train(glm, dataset, tmp_path / str(tokens), *options)
    layouts.assert_same_run(tmp_path / "40000", tmp_path / "4096", glm)
