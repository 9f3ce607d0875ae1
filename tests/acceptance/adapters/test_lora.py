"""LoRA where it has gone silently wrong elsewhere: through absorbed attention, on routed experts, and in a merge."""

import json

import pytest
import torch
from safetensors.torch import save_file

import checks
import product
import reference
import tiny

SHAPE = f"--lora-rank {tiny.RANK} --lora-alpha {tiny.ALPHA}"


def fresh_adapter(model, dataset, output, *options):
    product.train(model, dataset, output, "--learning-rate 0", SHAPE, *options)
    return output / "final"


@pytest.fixture(scope="module")
def expert_adapter(tmp_path_factory, model):
    """On every routed expert, with A and B both non-zero. PEFT 0.18 cannot make one under these names."""
    work = tmp_path_factory.mktemp("experts")
    dataset = tiny.write_dataset(tiny.make_samples(0), work / "data.jsonl")
    adapter = fresh_adapter(model("glm_moe_dsa"), dataset, work / "out", "--target-modules experts")
    torch.manual_seed(tiny.SEED)
    factors = {name: 0.1 * torch.randn_like(factor) for name, factor in tiny.read_weights(adapter).items()}
    save_file(factors, adapter / "adapter_model.safetensors")
    return adapter


@pytest.mark.parametrize(
    "options",
    ["--attention absorbed", "--attention expanded", "--attention auto", "--attention auto --recompute layer"],
)
def test_kv_b_proj_gets_its_gradient_in_every_form_of_attention(tmp_path, options):
    """Under `auto`, queries are expanded before the crossover and absorbed from there on. Samples end on both sides."""
    widths = dict(index_topk=16, kv_lora_rank=68, qk_nope_head_dim=24, qk_rope_head_dim=8, v_head_dim=40)
    crossover = round(0.93 * 16 * (2 * 68 + 8) / (24 + 8 + 40))
    model = tiny.write_model("glm_moe_dsa", tmp_path / "model", **widths)
    adapter = tiny.write_adapter(reference.load(model), tmp_path / "adapter", targets=("kv_b_proj",))
    checks.sgd_step(
        tmp_path,
        model,
        adapter,
        lambda ss: reference.peft_gradients(model, adapter, ss),
        "--adapter",
        adapter,
        options,
        lengths=[crossover + 1, crossover - 1, 2 * crossover, crossover],
    )


def test_a_moves_only_once_b_is_not_zero(tmp_path, glm, dataset):
    start = tiny.read_weights(fresh_adapter(glm, dataset, tmp_path / "fresh"))
    product.train(
        glm, dataset, tmp_path / "out", SHAPE, "--attention absorbed --learning-rate 0.01 --max-steps 2 --save-steps 1"
    )
    first, second = (tiny.read_weights(tmp_path / f"out/checkpoint-{step}") for step in (1, 2))
    for _, a, b in reference.factor_names(start):
        assert not start[b].any(), b
        assert first[b].any(dim=1).all(), b
        assert first[a].equal(start[a]), a
        assert (second[a] != start[a]).any(dim=1).all(), a


def test_fresh_a_is_drawn_as_in_peft_from_the_seed(tmp_path, llama, dataset):
    first, second = (tiny.read_weights(fresh_adapter(llama, dataset, tmp_path / seed, "--seed", seed)) for seed in "12")
    names = [a for _, a, _ in reference.factor_names(first)]
    assert not any(first[name].equal(second[name]) for name in names)
    scaled = torch.cat([first[name].flatten() * first[name].shape[1] ** 0.5 for name in names])  # It is uniform on ±1.
    assert scaled.abs().max() <= 1
    assert scaled.std().item() == pytest.approx(3**-0.5, rel=0.05)


def test_fresh_adapter_gives_the_base_applied_or_merged(tmp_path, glm, dataset):
    adapter = fresh_adapter(glm, dataset, tmp_path / "out", "--target-modules all-linear,experts,lm_head")
    checks.logprobs_match(tmp_path, glm, reference.load(glm), "--adapter", adapter)
    product.run("export --model", glm, "--adapter", adapter, "--output-dir", tmp_path / "merged")
    checks.assert_same_bits(tmp_path / "merged", glm)


def test_merged_model_is_the_trained_one(tmp_path, glm, dataset):
    product.train(
        glm, dataset, tmp_path / "out", "--target-modules all-linear,experts,lm_head --learning-rate 0.01 --max-steps 2"
    )
    product.run("export --model", glm, "--adapter", tmp_path / "out/final", "--output-dir", tmp_path / "merged")
    checks.logprobs_match(tmp_path, glm, reference.load(tmp_path / "merged"), "--adapter", tmp_path / "out/final")


def test_rank_and_alpha_are_recorded_for_peft(tmp_path, llama, dataset):
    adapter = fresh_adapter(llama, dataset, tmp_path / "out", "--lora-rank 3 --lora-alpha 4.5 --target-modules v_proj")
    config = json.loads((adapter / "adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"], config["base_model_name_or_path"]) == (3, 4.5, str(llama.resolve()))
    assert {min(factor.shape) for factor in tiny.read_weights(adapter).values()} == {3}


def test_experts_are_adapted_under_the_names_that_servers_load(glm, expert_adapter):
    adapted = {weight for weight, _, _ in reference.factor_names(tiny.read_weights(expert_adapter))}
    assert adapted == {name for name in tiny.read_weights(glm) if ".mlp.experts." in name}


@pytest.mark.parametrize(
    "options", ["--kernels fast", "--kernels reference", "--recompute layer --micro-batch-tokens 1"]
)
def test_each_experts_factors_get_their_gradient(tmp_path, glm, expert_adapter, options):
    factors = tiny.read_weights(expert_adapter)
    checks.sgd_step(
        tmp_path,
        glm,
        expert_adapter,
        lambda ss: reference.merged_gradients(glm, factors, ss),
        "--adapter",
        expert_adapter,
        options,
    )


def test_export_merges_each_experts_own_factors(tmp_path, glm, expert_adapter):
    product.run("export --model", glm, "--adapter", expert_adapter, "--output-dir", tmp_path / "merged")
    expected = reference.merge(tiny.read_weights(glm), tiny.read_weights(expert_adapter))
    torch.testing.assert_close(tiny.read_weights(tmp_path / "merged"), expected)


@pytest.mark.parametrize("target", ["wq_b", "gate"])
def test_indexers_and_routers_are_refused_as_targets(tmp_path, glm, dataset, target):
    assert f".{target}" in product.error(*product.training(glm, dataset, tmp_path / "out", "--target-modules", target))
