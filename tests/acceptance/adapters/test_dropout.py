"""LoRA's dropout against PEFT under the same masks, and rsLoRA."""

import json
import shutil

import pytest
import torch
from pytest import approx

import checks
import layouts
import product
import reference
import tiny
from gpus import use_mock
from layouts import CP, EP, PP, TP

RATE = 0.25
SEED = 7
WORD = (1 << 64) - 1
TARGETS = tuple(name for name in tiny.ADAPTED if name != "kv_b_proj")


def scramble(value):
    value = (value + 0x9E3779B97F4A7C15) & WORD
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & WORD
    value = (value ^ value >> 27) * 0x94D049BB133111EB & WORD
    return value ^ value >> 31


def derive(seed, use):
    if isinstance(use, int):
        return scramble(scramble(seed) ^ use)
    for start in range(0, len(use), 8):
        seed = derive(seed, int.from_bytes(use[start : start + 8].encode()))
    return derive(seed, len(use))


def kept(module, samples, index, channels):
    """Which inputs of a module the first step keeps for one sample, as src/model/dropout.cpp defines it."""

    def seeds(seed, identities):
        return torch.tensor([[bits & 0x7FFF, bits >> 32 & 0x7FFF] for bits in (derive(seed, i) for i in identities)])

    first = sum(len(sample["input_ids"]) for sample in samples[:index])
    tokens = [first + position + (token << 40) for position, token in enumerate(samples[index]["input_ids"])]
    levels = seeds(derive(derive(SEED, "dropout"), 0), tokens) @ seeds(derive(0, module), range(channels)).T
    return levels % 65536 >= RATE * 65536


def peft_gradients(model, adapter, samples):
    adapted = reference.adapted(model, adapter)
    index = 0
    for name, module in adapted.base_model.model.named_modules():
        if hasattr(module, "lora_dropout"):
            module.lora_dropout["default"].register_forward_hook(
                lambda _, inputs, out, name=name: out * kept(name, samples, index, out.shape[-1]) / (1 - RATE)
            )
    logprobs = []
    for index, sample in enumerate(samples):  # noqa: B007  # The hooks read it.
        logprobs.append(reference.logprobs(adapted, sample)[torch.tensor(sample["labels"][1:]) != -100])
    loss = -torch.cat(logprobs).mean()
    loss.backward()
    trained = {name: factor for name, factor in adapted.named_parameters() if factor.grad is not None}
    return loss.item(), {name.replace(".default.", "."): factor.grad for name, factor in trained.items()}


def config_of(adapter):
    return json.loads((adapter / "adapter_config.json").read_text())


@pytest.mark.parametrize("family", ["glm_moe_dsa", "llama"])
def test_a_step_is_pefts_under_the_same_masks(tmp_path, model, family):
    adapter = tiny.write_peft_adapter(
        reference.load(model(family)),
        tmp_path / "adapter",
        target_modules=r".*(self_attn\.(q_a|q_b|q|k|o)_proj|kv_a_proj_with_mqa)",
        lora_dropout=RATE,
    )
    checks.sgd_step(
        tmp_path,
        model(family),
        adapter,
        lambda samples: peft_gradients(model(family), adapter, samples),
        f"--seed {SEED} --micro-batch-tokens 60 --adapter",
        adapter,
    )
    assert config_of(tmp_path / "out/final")["lora_dropout"] == RATE


def test_masks_drop_their_share_and_no_two_tokens_or_channels_go_together():
    mask = kept("any", [{"input_ids": [5] * 2000}], 0, 2000).double()
    assert mask.mean() == approx(1 - RATE, abs=0.002)
    for rows in (mask, mask.T):
        assert (rows.mean(1) - (1 - RATE)).abs().max() < 0.06
        assert (torch.corrcoef(rows) - torch.eye(2000)).abs().mean() < 0.025  # Independent draws give 0.018.


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("glm_moe_dsa", f"--nproc 4 {TP} 2 {CP} 2 --recompute layer --micro-batch-tokens 50"),
        ("glm_moe_dsa", f"--nproc 4 {PP} 2 {EP} 2 --zero 3 --recompute nested --attention absorbed"),
        ("glm5_next", f"--nproc 2 {TP} 2 --no-sequence-parallel --recompute nested"),
        ("llama", f"--nproc 2 {TP} 2 --recompute partial"),
    ],
)
def test_every_layout_draws_the_same_masks(tmp_path, model, dataset, family, layout):
    options = "--threads 1 --optimizer sgd --learning-rate 0.3 --max-steps 3 --lora-dropout 0.3"
    plain = product.train(model(family), dataset, tmp_path / "plain", options)
    found = product.train(model(family), dataset, tmp_path / "ranks", options, layout)
    for key in ("loss", "grad_norm"):
        assert [step[key] for step in found] == approx([step[key] for step in plain], rel=2e-4)


def test_masks_change_with_the_step_and_the_seed_and_survive_a_resume(tmp_path, glm, dataset):
    adapter = tiny.write_adapter(reference.load(glm), tmp_path / "adapter", TARGETS)
    options = ["--adapter", adapter, "--lora-dropout 0.3 --max-steps 3"]
    losses = [
        step["loss"]
        for seed in "12"
        for step in product.train(glm, dataset, tmp_path / seed, *options, "--learning-rate 0 --seed", seed)
    ]
    assert len(set(losses)) == 6

    product.train(glm, dataset, tmp_path / "whole", *options, "--save-steps 2")
    shutil.copytree(tmp_path / "whole", tmp_path / "cut", ignore=shutil.ignore_patterns("final"))
    product.train(glm, dataset, tmp_path / "cut", *options, "--resume")
    checks.assert_same_bits(tmp_path / "cut/final", tmp_path / "whole/final")


def test_verify_proves_a_run_with_dropout(glm, dataset):
    layouts.verifies(glm, dataset, f"--target-modules served --lora-dropout 0.2 --nproc 2 {CP} 2")


def test_a_gpu_draws_the_cpus_masks(tmp_path, glm, dataset, monkeypatch):
    options = "--optimizer sgd --learning-rate 0.3 --max-steps 2 --lora-dropout 0.3"
    on_cpu = product.train(glm, dataset, tmp_path / "cpu", options)
    use_mock(monkeypatch)
    on_gpu = product.train(glm, dataset, tmp_path / "gpu", options, "--device cuda")
    assert [step["grad_norm"] for step in on_gpu] == approx([step["grad_norm"] for step in on_cpu], rel=1e-3)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--target-modules all-linear", "kv_b_proj"),
        ("--target-modules experts", "routed experts"),
        ("--target-modules lm_head", "lm_head"),
        ("--objective dpo", "--objective dpo"),
        ("--lora-dropout 1", "--lora-dropout"),
    ],
)
def test_what_cannot_take_dropout_is_refused(tmp_path, glm, dataset, options, cause):
    assert cause in product.error(*product.training(glm, dataset, tmp_path, "--lora-dropout 0.1", options), status=2)


def test_a_new_rslora_adapter_trains_and_loads_as_pefts(tmp_path, llama, dataset):
    options = "--lora-rank 9 --lora-alpha 6 --optimizer sgd --learning-rate 0.1"
    [plain] = product.train(llama, dataset, tmp_path / "plain", options)
    [stabilised] = product.train(llama, dataset, tmp_path / "out", options, "--use-rslora")
    assert stabilised["grad_norm"] == approx(3 * plain["grad_norm"], rel=1e-5)
    adapter = tmp_path / "out/final"
    assert config_of(adapter)["use_rslora"] is True
    checks.logprobs_match(tmp_path, llama, reference.adapted(llama, adapter), "--adapter", adapter)
    training = product.training(llama, dataset, tmp_path / "more", "--use-rslora --adapter", tmp_path / "plain/final")
    assert "--use-rslora differs" in product.error(*training, status=2)


def test_a_plan_counts_its_temporaries_and_refuses_what_a_run_would(glm):
    def temporaries(*options):
        return product.report("plan --gpu h100 --micro-batch-tokens 4096 --model", glm, *options)["memory"][
            "temporaries"
        ]

    assert temporaries("--lora-dropout 0.1") > temporaries()
    product.refuses("plan --lora-dropout 0.1 --target-modules all-linear --model", glm, naming=["kv_b_proj"])
