"""What GLM's relatives have beyond the checks of test_families.py: layouts, wrappers and other names."""

import functools
import json

import pytest
import torch

import checks
import layouts
import product
import reference
import tiny
from layouts import CP, EP, PP, TP

GRANITE = dict(num_local_experts=6, num_experts_per_tok=2, intermediate_size=48)
VARIANTS = {
    "granite with experts": ("granitemoehybrid", GRANITE),
    "glm4_moe as Air": (
        "glm4_moe",
        dict(use_qk_norm=False, rope_parameters=tiny.YARN | dict(partial_rotary_factor=0.25)),
    ),
    "qwen3_moe unnormalised": ("qwen3_moe", dict(norm_topk_prob=False, mlp_only_layers=[], decoder_sparse_step=2)),
}
WRAPPED = ["qwen3_5", "qwen3_5_moe"]


@pytest.fixture(scope="module")
def relative(tmp_path_factory, model):
    @functools.cache
    def write(name):
        if name not in VARIANTS:
            return model(name)
        return tiny.write_model(VARIANTS[name][0], tmp_path_factory.mktemp("relative"), **VARIANTS[name][1])

    return write


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        *(
            (name, f"--nproc 4 {TP} 2 {CP} 2")
            for name in ("glm4_moe", "qwen2", "qwen3", "qwen3_moe", "qwen3_5_text", "qwen3_5_moe_text")
        ),
        ("qwen3_5_moe_text", f"--nproc 2 {TP} 2 {EP} 2 --no-sequence-parallel --recompute nested"),
        ("granite with experts", f"--nproc 4 {PP} 2 {TP} 2 {EP} 2"),
        *((name, "") for name in [*VARIANTS, *WRAPPED]),
    ],
)
def test_a_full_step_has_transformers_gradients(tmp_path, relative, name, layout):
    checks.full_step(tmp_path, relative(name), layout)


@pytest.mark.parametrize("name", ["granite with experts", *WRAPPED])
def test_peft_applies_a_default_adapter_and_transformers_loads_the_merge(tmp_path, relative, dataset, name):
    base, final, merged = relative(name), tmp_path / "run/final", tmp_path / "merged"
    product.train(base, dataset, tmp_path / "run", "--learning-rate 0.02")
    adapted = reference.adapted(base, final)
    checks.logprobs_match(tmp_path, base, adapted, "--adapter", final)
    product.run("export --model", base, "--adapter", final, "--output-dir", merged, "--max-shard-size 300KB")
    reference.load_strictly(merged)
    checks.logprobs_match(tmp_path, merged, adapted)
    checks.logprobs_match(tmp_path, merged, reference.load(merged))


@pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore::peft.utils.warning.PeftWarning")
@pytest.mark.parametrize("name", ["glm4_moe", "qwen3_moe", "qwen3_5_moe_text"])
def test_peft_applies_factors_on_the_experts(tmp_path, relative, dataset, name):
    product.train(relative(name), dataset, tmp_path / "run", "--learning-rate 0.02 --target-modules all-linear,experts")
    final = tmp_path / "run/final"
    checks.logprobs_match(tmp_path, relative(name), reference.adapted(relative(name), final), "--adapter", final)


@pytest.mark.parametrize("name", ["granite with experts", "qwen3_5_moe"])
def test_factors_on_experts_that_peft_would_ignore_are_refused(tmp_path, relative, dataset, name):
    command = product.training(relative(name), dataset, tmp_path / "run", "--target-modules experts")
    assert "PEFT would load" in product.error(*command, status=2)


def test_kimi_k25_is_kimi_k2_beside_a_tower(tmp_path, model, dataset):
    """transformers cannot load what it saves of this model, so the published names are given here."""
    text, tower = model("deepseek_v3"), {"mm_projector.proj.0.bias": torch.randn(128)}
    weights = {f"language_model.{name}": tensor for name, tensor in tiny.read_weights(text).items()} | tower
    config = tiny.make_config("kimi_k25", tiny.read_config(text)).to_dict()
    config["text_config"]["model_type"] = "kimi_k2"
    base = tiny.write_weights(tmp_path / "kimi", weights, config)
    checks.logprobs_match(tmp_path, base, reference.load(text))

    product.train(base, dataset, tmp_path / "run", "--learning-rate 0.02")
    final, merged = tmp_path / "run/final", tmp_path / "merged"
    product.run("export --model", base, "--adapter", final, "--output-dir", merged)
    assert tiny.read_weights(merged).keys() == weights.keys()
    checks.logprobs_match(tmp_path, base, reference.load(merged), "--adapter", final)
    checks.logprobs_match(tmp_path, base, reference.adapted(base, final), "--adapter", final)


@pytest.mark.parametrize("name", ["granite with experts", "qwen3_5_moe"])
def test_stacked_experts_compute_the_same(tmp_path, relative, name):
    """Qwen3.5 is published so."""
    truth = reference.load(relative(name))
    truth.save_pretrained(tmp_path / "m", save_original_format=False)
    assert any(name.endswith(".experts.gate_up_proj") for name in tiny.read_weights(tmp_path / "m"))
    checks.logprobs_match(tmp_path, tmp_path / "m", truth)


def test_the_text_of_a_multimodal_model_computes_the_same_when_saved_alone(tmp_path, relative):
    truth = tiny.model_class("qwen3_5_text").from_pretrained(relative("qwen3_5"))
    truth.save_pretrained(tmp_path / "m")
    checks.logprobs_match(tmp_path, tmp_path / "m", reference.load(relative("qwen3_5")))


def test_granites_experts_resume_and_stay_stacks_if_only_some_train(tmp_path, relative, dataset):
    base = tiny.as_published(relative("granite with experts"), tmp_path / "base", "bfloat16")
    options = "--tuner full --train-only experts.1 --learning-rate 0.01 --lr-scheduler constant --save-steps 1"
    product.train(base, dataset, tmp_path / "whole", options, "--max-steps 2")
    product.train(base, dataset, tmp_path / "broken", options, "--max-steps 1")
    product.train(base, dataset, tmp_path / "broken", options, "--max-steps 2 --resume")
    checks.assert_same_bits(tmp_path / "broken/checkpoint-2", tmp_path / "whole/checkpoint-2")
    name = "model.layers.0.block_sparse_moe.input_linear.weight"
    before, after = tiny.read_weights(base)[name], tiny.read_weights(tmp_path / "whole/final")[name]
    assert [not new.equal(old.float()) for new, old in zip(after, before, strict=True)] == [
        index == 1 for index in range(6)
    ]


def test_qwens_mtp_block_is_carried_through(tmp_path, relative, dataset):
    block = {"mtp.fc.weight": torch.randn(96, 192), "mtp.layers.0.input_layernorm.weight": torch.randn(96)}
    base = tiny.write_variant(relative("qwen3_5"), tmp_path / "base", block)
    product.train(base, dataset, tmp_path / "run", "--tuner full")
    saved = tiny.read_weights(tmp_path / "run/final")
    assert all(saved[name].equal(tensor) for name, tensor in block.items())


def test_glm4_moe_trains_its_mtp_block(tmp_path, relative):
    config = tiny.read_config(relative("glm4_moe")) | dict(num_nextn_predict_layers=1)
    (tmp_path / "glm.json").write_text(json.dumps(config))
    product.run("init --config", tmp_path / "glm.json", "--output-dir", tmp_path / "new")
    assert "model.layers.3.self_attn.q_norm.weight" in tiny.read_weights(tmp_path / "new")
    samples = layouts.write_samples(tmp_path / "samples.jsonl", [22, 7, 41])
    report = layouts.verifies(tmp_path / "new", samples, f"--tuner full --mtp-loss-coef 0.3 --nproc 2 {TP} 2")
    assert any(row["name"].startswith("model.layers.3.self_attn") for row in report["checks"])


@pytest.mark.parametrize("name", ["glm4_moe", "qwen3_5_moe_text", "granite with experts"])
def test_bfloat16_on_fp8_weights_is_verified(tmp_path, relative, name):
    product.run("export --save-dtype fp8 --model", relative(name), "--output-dir", tmp_path / "fp8")
    samples = layouts.write_samples(tmp_path / "samples.jsonl", [22, 7, 41])
    layouts.verifies(tmp_path / "fp8", samples, "--dtype bfloat16")


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("qwen2", "use_sliding_window", True),
        ("qwen3_moe", "output_router_logits", True),
        ("qwen3_moe", "num_experts_per_tok", 9),
        ("qwen3_5_text", "attn_output_gate", False),
        ("qwen3_5_text", "linear_num_key_heads", 3),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, relative, name, key, value):
    (tmp_path / "config.json").write_text(json.dumps(tiny.read_config(relative(name)) | {key: value}))
    product.refuses("inspect --model", tmp_path / "config.json", naming=[key])
