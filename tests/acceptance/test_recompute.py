"""--recompute: what each level repeats, and that none changes a bit."""

import json
from collections import Counter

import pytest

import checks
import product
from layouts import CP, EP, PP, TP


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("glm_moe_dsa", "--tuner lora --target-modules all-linear,experts --micro-batch-tokens 50"),
        ("glm_moe_dsa", "--tuner full --qk-clip 1 --indexer-loss-coef 0.1 --dtype bfloat16"),
        ("glm_moe_dsa", f"--tuner full --nproc 4 {CP} 2 {PP} 2 --zero 3 --micro-batch-tokens 50"),
        ("glm5_next", f"--tuner lora --nproc 2 {TP} 2 {EP} 2 --attention absorbed"),
        ("llama", "--tuner full --qk-clip 1"),
    ],
)
def test_partial_recomputation_changes_no_bit(tmp_path, model, dataset, family, options):
    for level in ("partial", "layer"):
        product.train(model(family), dataset, tmp_path / level, options, "--max-steps 2 --recompute", level)
    checks.assert_same_bits(tmp_path / "partial/final", tmp_path / "layer/final")


def test_partial_recomputation_gives_the_reference_gradients(tmp_path, glm):
    checks.lora_step(tmp_path, glm, "--recompute partial --micro-batch-tokens 50")


def test_what_each_level_repeats(tmp_path, glm, dataset):
    def calls(level):
        product.train(glm, dataset, tmp_path / level, "--profile 1 --recompute", level)
        events = json.loads((tmp_path / level / "profile/step-1.rank-0.json").read_text())["traceEvents"]
        counts = Counter(event["name"] for event in events if event.get("cat") == "user_annotation")
        return counts["indexer"], counts["attention"], counts["experts"]

    indexer, attention, experts = calls("none")
    assert min(indexer, attention, experts) > 0
    assert calls("partial") == (indexer, attention, 2 * experts)
    assert calls("layer") == (indexer, 2 * attention, 2 * experts)
