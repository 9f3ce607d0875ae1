"""QK-Clip, against the logits that transformers' softmax sees."""

import pytest
import torch
from pytest import approx

import checks
import product
import reference
import tiny
from layouts import PP


@pytest.mark.parametrize("check", [checks.qk_clip_step, checks.qk_clip_lasts])
@pytest.mark.parametrize("family", ["glm_moe_dsa", "glm5_next", "deepseek_v3", "llama", "granitemoehybrid"])
def test_heads_come_back_to_the_threshold(tmp_path, model, family, check):
    check(tmp_path, model(family))


def test_the_clip_reaches_the_master_weights(tmp_path, model):
    checks.qk_clip_lasts(tmp_path, model("deepseek_v3"), "--dtype bfloat16", tolerance=0.04)


@pytest.mark.parametrize(
    "options",
    [
        "--attention absorbed --recompute layer --micro-batch-tokens 50",
        "--attention expanded --kernels reference",
        "--nproc 3 --zero 3",
    ],
)
def test_peaks_do_not_depend_on_the_way_of_computing(tmp_path, glm, options):
    checks.qk_clip_step(tmp_path, glm, options)


def test_a_stage_without_attention_takes_part(tmp_path, model):
    checks.qk_clip_step(tmp_path, model("granitemoehybrid"), f"--nproc 3 {PP} 3")


def test_a_query_bias_is_scaled_too(tmp_path):
    checks.qk_clip_lasts(tmp_path, tiny.write_model("llama", tmp_path / "model", attention_bias=True))


def test_alpha_1_leaves_the_keys_alone(tmp_path, glm):
    checks.qk_clip_lasts(tmp_path, glm, "--qk-clip-alpha 1")
    name = "model.layers.0.self_attn.kv_b_proj.weight"
    assert tiny.read_weights(tmp_path / "out/final")[name].equal(tiny.read_weights(glm)[name])


def test_a_threshold_that_is_never_reached_changes_no_bit(tmp_path, model, dataset):
    options = "--tuner full --optimizer muon --learning-rate 0.01 --max-steps 2 --nproc 2"
    plain = product.train(model("glm5_next"), dataset, tmp_path / "plain", options)
    clipped = product.train(model("glm5_next"), dataset, tmp_path / "clipped", options, "--qk-clip 1000")
    checks.assert_same_bits(tmp_path / "clipped/final", tmp_path / "plain/final")
    assert "max_attention_logit" not in plain[0]
    assert [step["clipped_heads"] for step in clipped] == [0, 0]


def test_peaks_are_logged_under_lora_and_belong_to_one_step(tmp_path, llama):
    samples = tiny.make_samples(0)[:2]  # The first is long, and the second is short and has lower peaks.
    dataset = tiny.write_dataset(samples, tmp_path / "data.jsonl")
    options = "--log-max-logit --learning-rate 0 --batch-size 1 --max-steps 2"
    steps = product.train(llama, dataset, tmp_path / "out", options)
    peaks = [checks.flat(reference.max_logits(llama, [sample])).max().item() for sample in samples]
    assert peaks[1] < peaks[0]
    assert [step["max_attention_logit"] for step in steps] == approx(peaks, rel=1e-4)


def test_peaks_of_zero_or_less_scale_nothing(tmp_path, dataset):
    """One group of heads has no queries, and the other's point away from their keys."""
    source = tiny.write_model("granitemoehybrid", tmp_path / "source", attention_bias=True)
    weights, layer = tiny.read_weights(source), "model.layers.1.self_attn"
    changed = {name: torch.zeros_like(weights[name]) for name in (f"{layer}.{p}_proj.weight" for p in "qk")}
    changed[f"{layer}.k_proj.bias"] = torch.ones_like(weights[f"{layer}.k_proj.bias"])
    changed[f"{layer}.q_proj.bias"] = torch.cat([torch.zeros(48), -torch.ones(48)])
    model = tiny.write_variant(source, tmp_path / "model", changed)
    [step] = product.train(model, dataset, tmp_path / "out", "--tuner full --learning-rate 0 --qk-clip 0.001")
    assert step["max_attention_logit"] == 0
    checks.assert_same_bits(tmp_path / "out/final", model)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--tuner lora --qk-clip 10", "--tuner full"),
        ("--tuner indexer --qk-clip 10", "--tuner full"),
        ("--tuner full --qk-clip 10 --layers 1", "softmax attention"),
        ("--log-max-logit --layers 1", "softmax attention"),
    ],
)
def test_a_clip_that_could_change_nothing_is_refused(tmp_path, model, dataset, options, cause):
    assert cause in product.error(*product.training(model("glm5_next"), dataset, tmp_path / "out", options), status=2)
