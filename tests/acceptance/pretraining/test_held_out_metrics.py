"""The MTP block's and the indexers' metrics on an evaluation set."""

import json

import pytest
from pytest import approx

import checks
import layouts
import product
import recipe_reference
from layouts import CP, PP, TP

BOTH = "--tuner full --mtp-loss-coef 0.3 --mtp-steps 3 --indexer-loss-coef 0.5"
INDEXERS = ["indexer_loss", "indexer_recall"]
SEVERAL_BATCHES = "--micro-batch-tokens 24"


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    return recipe_reference.write_with_mtp(model("glm_moe_dsa"), tmp_path_factory.mktemp("mtp"))


@pytest.fixture
def held_out(tmp_path):
    """The samples are unequal in tokens, labels and measured queries, so that a mean of batches' means is far off."""
    return layouts.write_samples(tmp_path / "unseen.jsonl", [90, 1, 2, 3, 21, 5, 52, 4, 18, 7])


@pytest.fixture
def trained_on(tmp_path):
    return layouts.write_samples(tmp_path / "data.jsonl", [25, 12], seed=1)


def evaluations(output):
    lines = map(json.loads, (output / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if "eval_set" in line]


@pytest.mark.parametrize(
    ("recipe", "names", "options"),
    [
        (BOTH, ["loss", "mtp_loss", *INDEXERS], ""),
        (BOTH, ["loss", "mtp_loss", *INDEXERS], f"{SEVERAL_BATCHES} --nproc 4 {TP} 2 {CP} 2"),
        ("--tuner full --mtp-loss-coef 0.3", ["loss", "mtp_loss"], f"{SEVERAL_BATCHES} --nproc 4 {PP} 2"),
        ("--tuner indexer --mtp-steps 2", INDEXERS, SEVERAL_BATCHES),
    ],
)
def test_they_equal_a_step_on_the_whole_set(tmp_path, one_rank, folder, held_out, trained_on, recipe, names, options):
    still = f"{recipe} --learning-rate 0 --max-steps 1"
    [step] = product.steps(one_rank(folder, held_out, still))
    product.train(folder, trained_on, tmp_path / "out", "--threads 1", still, "--eval-dataset", held_out, options)
    _, line = evaluations(tmp_path / "out")
    for name in names:
        assert step[name]
        assert line[f"eval_{name}"] == approx(step[name], rel=1e-4), name
    assert ("eval_indexer_loss" in line) == ("indexer_loss" in names)


def test_evaluating_changes_no_bit_of_the_training(tmp_path, folder, held_out, trained_on):
    side = "--balance-loss-coef 1 --router-z-loss-coef 0.1 --z-loss-coef 0.1 --router-bias-rate 0.01 --qk-clip 2"
    options = f"--threads 1 {BOTH} {side} --learning-rate 0.01 --max-steps 2 {SEVERAL_BATCHES} --nproc 2"
    plain = product.train(folder, trained_on, tmp_path / "plain", options)
    watched = product.train(folder, trained_on, tmp_path / "out", options, "--eval-steps 1 --eval-dataset", held_out)
    assert [line["step"] for line in evaluations(tmp_path / "out")] == [0, 1, 2]
    checks.assert_same_bits(tmp_path / "out/final", tmp_path / "plain/final")
    losses = [name for name in plain[0] if name.endswith("loss")]
    for name in [*losses, "grad_norm", "indexer_recall", "max_expert_load", "max_attention_logit"]:
        assert [step[name] for step in watched] == [step[name] for step in plain], name
