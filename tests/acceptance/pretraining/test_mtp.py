"""Training the multi-token prediction block."""

import functools

import pytest
import torch
from pytest import approx

import checks
import layouts
import product
import recipe_reference
import reference
import tiny
from layouts import CP, EP, PP, TP

COEFFICIENT = 0.3
LENGTHS = [61, 1, 2, 3, 23]
TRAINING = f"--tuner full --mtp-loss-coef {COEFFICIENT}"


@pytest.fixture(scope="module")
def with_mtp(model, tmp_path_factory):
    return functools.cache(
        lambda family: recipe_reference.write_with_mtp(model(family), tmp_path_factory.mktemp("mtp"))
    )


@functools.cache
def expected_step(folder, indexers=False):
    """Samples, and the metrics and updates of one step on them that also balances the routers."""

    def step(samples):
        models = recipe_reference.WithMtp(folder)
        loads, draft_loads = map(recipe_reference.count_loads, (models.main, models.draft))
        runs = [recipe_reference.watch_indexers(each) for each in (models.main, models.draft) if indexers]
        loss, mtp_loss = models.losses(samples)
        indexer_loss = sum(recipe_reference.summed_indexer_loss(each, 1) for each in runs) / sum(LENGTHS)
        (loss + COEFFICIENT * mtp_loss + indexer_loss).backward()
        loads |= {models.stored_names[name]: load for name, load in draft_loads.items()}
        updates = {name: -checks.RATE * grad for name, grad in models.gradients().items()}
        return dict(loss=loss.item(), mtp_loss=mtp_loss.item()), updates | recipe_reference.bias_updates(loads, 0.01)

    return reference.without_ties(step, lengths=LENGTHS)


def assert_step(work, folder, options, *, indexers=False):
    samples, (metrics, updates) = expected_step(folder, indexers)
    dataset = tiny.write_dataset(samples, work / "data.jsonl")
    sgd = f"--optimizer sgd --learning-rate {checks.RATE} --router-bias-rate 0.01"
    [step] = product.train(folder, dataset, work / "out", TRAINING, sgd, options)
    assert {key: step[key] for key in metrics} == approx(metrics, rel=1e-4)
    tolerance = 3e-2 if indexers else 2e-3  # See checks.indexer_step.
    checks.assert_moved(tiny.read_weights(folder), tiny.read_weights(work / "out/final"), updates, tolerance)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("glm_moe_dsa", ""),
        ("glm_moe_dsa", "--micro-batch-tokens 3 --recompute layer"),
        ("glm_moe_dsa", f"--nproc 3 {CP} 3"),
        ("glm_moe_dsa", f"--nproc 4 {PP} 2 {TP} 2 {EP} 2 --no-sequence-parallel"),
        ("glm_moe_dsa", f"--nproc 4 {PP} 2 --zero 3"),
        ("glm5_next", ""),
        ("glm5_next", f"--nproc 4 {TP} 2 {CP} 2"),
        ("deepseek_v3", ""),
    ],
)
def test_a_step_has_the_reference_losses_and_updates(tmp_path, with_mtp, family, options):
    assert_step(tmp_path, with_mtp(family), options)


@pytest.mark.parametrize("layout", ["", f"--nproc 4 {TP} 2 {CP} 2"])
def test_its_indexer_learns_with_the_others(tmp_path, with_mtp, layout):
    assert_step(tmp_path, with_mtp("glm_moe_dsa"), f"--indexer-loss-coef 1 {layout}", indexers=True)


@pytest.mark.parametrize("lengths", [[3], [3, 2], [4]])
def test_verify_has_no_alarm_for_samples_too_short_to_teach_the_block(tmp_path, with_mtp, lengths):
    dataset = layouts.write_samples(tmp_path / "data.jsonl", lengths)
    layouts.verifies(with_mtp("glm_moe_dsa"), dataset, "--tuner full --mtp-loss-coef 0.3")


def test_the_blocks_training_passes_verify(tmp_path, with_mtp):
    dataset = layouts.write_samples(tmp_path / "data.jsonl", [50, 21])
    layouts.verifies(with_mtp("glm_moe_dsa"), dataset, TRAINING, f"--optimizer muon --qk-clip 2 --nproc 2 {PP} 2")


@pytest.mark.parametrize(("options", "follows"), [("--tuner full", [True, False]), (TRAINING, [True, True])])
def test_copies_of_the_embedding_and_head_follow_their_originals(tmp_path, with_mtp, dataset, options, follows):
    """A tensor that was no copy is left alone, unless the block has been trained to work with the original."""
    source = with_mtp("deepseek_v3")
    weights, block = tiny.read_weights(source), recipe_reference.block_path(source)
    originals = {f"{block}.embed_tokens.weight": "model.embed_tokens.weight"}
    originals[f"{block}.shared_head.head.weight"] = "lm_head.weight"
    copies = {copy: factor * weights[name] for (copy, name), factor in zip(originals.items(), (1, 2), strict=True)}
    model = tiny.write_variant(source, tmp_path / "model", copies)
    product.train(model, dataset, tmp_path / "out", options, "--learning-rate 0.01")
    saved = tiny.read_weights(tmp_path / "out/final")
    for (copy, name), refreshed in zip(originals.items(), follows, strict=True):
        assert not saved[name].equal(weights[name])
        torch.testing.assert_close(saved[copy], saved[name] if refreshed else copies[copy], atol=0, rtol=0)


def test_training_the_block_is_refused_without_one_or_under_lora(tmp_path, glm, with_mtp, dataset):
    def error(model, options, status):
        return product.error(*product.training(model, dataset, tmp_path / "out", options), status=status)

    assert "no MTP block" in error(tiny.write_variant(glm, tmp_path / "none", num_nextn_predict_layers=0), TRAINING, 1)
    assert "MTP block" in error(tiny.write_variant(glm, tmp_path / "absent", num_nextn_predict_layers=1), TRAINING, 1)
    assert "--tuner full" in error(with_mtp("glm_moe_dsa"), "--tuner lora --mtp-loss-coef 0.1", 2)
