"""--recompute: what each level repeats, and that none changes the result."""

import json
from collections import Counter

import pytest

import checks
import layouts
import product
from layouts import CP, EP, PP, TP


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("glm_moe_dsa", "--tuner lora --target-modules all-linear,experts --micro-batch-tokens 50"),
        ("glm_moe_dsa", "--tuner full --qk-clip 1 --indexer-loss-coef 0.1 --dtype bfloat16"),
        ("glm_moe_dsa", f"--tuner full --nproc 4 {CP} 2 {PP} 2 --zero 3 --micro-batch-tokens 50"),
        ("glm5_next", f"--target-modules all-linear --nproc 2 {TP} 2 {EP} 2 --attention absorbed"),
        ("llama", "--tuner full --qk-clip 1"),
    ],
)
def test_partial_recomputation_changes_no_bit(tmp_path, model, dataset, family, options):
    for level in ("partial", "layer"):
        product.train(model(family), dataset, tmp_path / level, options, "--max-steps 2 --recompute", level)
    checks.assert_same_bits(tmp_path / "partial/final", tmp_path / "layer/final")


@pytest.mark.parametrize(
    ("family", "level"), [("glm_moe_dsa", "partial"), ("glm_moe_dsa", "nested"), ("glm5_next", "nested")]
)
def test_adapter_gets_the_reference_gradients(tmp_path, model, family, level):
    checks.lora_step(tmp_path, model(family), "--micro-batch-tokens 50 --recompute", level)


@pytest.mark.parametrize("family", ["glm_moe_dsa", "glm5_next", "granitemoehybrid"])
@pytest.mark.parametrize("layout", ["", f"--nproc 4 {TP} 2 {CP} 2 --zero 3"])
def test_nested_recomputation_gives_the_reference_gradients(tmp_path, model, family, layout):
    checks.full_step(tmp_path, model(family), "--recompute nested --micro-batch-tokens 150", layout)


@pytest.mark.parametrize(
    "options",
    [
        "--qk-clip 1 --indexer-loss-coef 0.1",
        "--train-only layers.2.self_attn.g_b_proj",
        f"--nproc 6 {CP} 3 {PP} 2 {EP} 3 --micro-batch-tokens 1",
    ],
)
def test_nested_recomputation_agrees_under_side_losses_frozen_layers_and_idle_ranks(tmp_path, model, options):
    hybrid = model("glm5_next")
    dataset = layouts.write_samples(tmp_path / "samples.jsonl", [60, 2, 33])
    for level in ("none", "nested"):
        product.train(hybrid, dataset, tmp_path / level, layouts.TWO_STEPS, options, "--recompute", level)
    layouts.assert_same_run(tmp_path / "nested", tmp_path / "none", hybrid)


def test_each_level_repeats_only_its_own_parts(tmp_path, glm, dataset):
    def calls(level):
        product.train(glm, dataset, tmp_path / level, "--profile 1 --recompute", level)
        events = json.loads((tmp_path / level / "profile/step-1.rank-0.json").read_text())["traceEvents"]
        counts = Counter(event["name"] for event in events if event.get("cat") == "user_annotation")
        return counts["indexer"], counts["attention"], counts["experts"]

    indexer, attention, experts = calls("none")
    assert min(indexer, attention, experts) > 0
    assert calls("partial") == (indexer, attention, 2 * experts)
    assert calls("layer") == (indexer, 2 * attention, 2 * experts)
    nested_indexer, nested_attention, nested_experts = calls("nested")
    assert (nested_indexer, nested_experts) == (indexer, 2 * experts)
    assert 3 * attention <= nested_attention <= 6 * attention  # Each time it runs in two halves.
