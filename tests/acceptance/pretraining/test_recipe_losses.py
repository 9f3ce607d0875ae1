"""The MTP block unrolled for several steps, the balance loss and the z-losses, mostly in one run."""

import functools
from dataclasses import replace

import pytest
import torch

import gpus
import layouts
import product
import recipe_losses
import recipe_reference
import reference
import tiny
from layouts import CP, EP, PP, TP
from recipe_losses import Recipe

# Each term's gradient is a large part of the whole, and no two coefficients are the same.
SIDE = Recipe(balance=3, router_z=0.2, z=0.1)
ALL = replace(SIDE, mtp_steps=3, mtp=0.7, indexer=0.5, bias_rate=0.01)
LORA = replace(SIDE, tuner="lora")
INDEXERS = Recipe(tuner="indexer", mtp_steps=3)
PACKED = "--micro-batch-tokens 30"
GRANITE = dict(num_local_experts=6, num_experts_per_tok=2, intermediate_size=48)


@pytest.fixture(scope="module")
def with_mtp(model, tmp_path_factory):
    return functools.cache(
        lambda family: recipe_reference.write_with_mtp(model(family), tmp_path_factory.mktemp("mtp"))
    )


@pytest.fixture(scope="module")
def adapter(model, tmp_path_factory):
    return tiny.write_adapter(reference.load(model("glm_moe_dsa")), tmp_path_factory.mktemp("lora") / "adapter")


@pytest.fixture(scope="module")
def everything(with_mtp):
    return recipe_losses.expect(with_mtp("glm_moe_dsa"), ALL, weighted=True)


@pytest.fixture(scope="module")
def adapted(model, adapter):
    return recipe_losses.expect(model("glm_moe_dsa"), LORA, adapter)


@pytest.mark.parametrize(
    "options",
    [
        "--recompute none",
        f"--recompute partial {PACKED}",
        "--recompute layer --micro-batch-tokens 3",
        "--nproc 4 --zero 3",
        f"--nproc 4 {TP} 2 {CP} 2 --sequence-parallel --recompute layer",
        f"--nproc 4 {CP} 4 {EP} 2 --recompute nested {PACKED}",
        f"--nproc 4 {PP} 2 {TP} 2 {EP} 2 --no-sequence-parallel {PACKED}",
    ],
)
def test_all_losses_together_have_the_reference_gradients(tmp_path, everything, options):
    everything.check(tmp_path, options)


@pytest.mark.parametrize("options", ["--offload activations --recompute layer", f"--nproc 4 {PP} 2 {CP} 2 {EP} 2"])
def test_they_do_on_a_gpu(tmp_path, monkeypatch, everything, options):
    gpus.use_mock(monkeypatch)
    everything.check(tmp_path, gpus.CUDA, PACKED, options)


@pytest.mark.parametrize(
    "options",
    ["--recompute none", f"--nproc 4 {TP} 2 {CP} 2 --recompute layer", f"--nproc 4 {PP} 2 {EP} 2 {PACKED}"],
)
def test_the_side_losses_reach_an_adapter(tmp_path, adapted, options):
    adapted.check(tmp_path, options)


@pytest.mark.parametrize(
    ("family", "recipe", "options"),
    [
        ("glm5_next", replace(ALL, mtp_steps=2), f"--nproc 4 {TP} 2 {CP} 2"),
        ("deepseek_v32", replace(SIDE, mtp=0.7), ""),  # Its router has groups, and --mtp-steps has its default.
    ],
)
def test_other_families_with_a_block(tmp_path, with_mtp, family, recipe, options):
    recipe_losses.expect(with_mtp(family), recipe, lengths=[61, 1, 2, 3, 9]).check(tmp_path, options)


@pytest.mark.parametrize(
    ("family", "keys", "recipe", "options"),
    [
        ("qwen3_moe", {}, Recipe(balance=3), f"--nproc 4 {TP} 2 {CP} 2 {EP} 2"),
        ("qwen3_moe", {}, Recipe(router_z=0.2), "--recompute layer"),
        ("granitemoehybrid", GRANITE, SIDE, ""),  # The head's logits are those after logits_scaling.
        ("llama", {}, Recipe(z=0.1), f"--nproc 4 {TP} 2 {PP} 2"),
    ],
)
def test_softmax_routers_and_each_loss_alone(tmp_path, family, keys, recipe, options):
    recipe_losses.expect(tiny.write_model(family, tmp_path / "model", **keys), recipe).check(tmp_path, options)


def test_steps_with_no_label_or_no_row_count_as_zero(tmp_path, with_mtp):
    recipe = replace(ALL, mtp_steps=5, indexer=0)
    recipe_losses.expect(with_mtp("glm_moe_dsa"), recipe, lengths=[5, 1, 2]).check(tmp_path, f"--nproc 2 {CP} 2")


@pytest.mark.parametrize(
    ("recipe", "options"),
    [
        (INDEXERS, f"--nproc 4 {TP} 2 {CP} 2 --recompute layer"),
        (replace(INDEXERS, mtp_steps=2, dense=True), f"--nproc 4 {PP} 2 {PACKED}"),
        (replace(INDEXERS, mtp_steps=1), ""),
        (replace(INDEXERS, mtp_steps=0), ""),
    ],
)
def test_the_indexer_tuner_trains_the_blocks_indexer_if_given_steps(tmp_path, with_mtp, recipe, options):
    folder = with_mtp("glm_moe_dsa")
    expected = recipe_losses.expect(folder, recipe, lengths=[61, 1, 2, 3, 23])
    assert all(".indexer." in name for name in expected.updates)
    block = recipe_reference.block_path(folder)
    assert any(name.startswith(block) for name in expected.updates) == (recipe.mtp_steps > 0)
    expected.check(tmp_path, options)


def test_the_blocks_heads_are_clipped_by_their_peak_over_the_steps(tmp_path, with_mtp):
    folder = with_mtp("glm_moe_dsa")
    samples, peaks = reference.without_ties(lambda ss: recipe_losses.block_peaks(folder, ss, 3), lengths=[41, 1, 2, 9])
    assert len(peaks.argmax(0).unique()) > 1, "one step has all the peaks"
    attention, threshold = f"{recipe_reference.block_path(folder)}.self_attn", peaks.min().item() / 2
    dataset = tiny.write_dataset(samples, tmp_path / "data.jsonl")
    options = f"--tuner full --mtp-loss-coef 1 --mtp-steps 3 --learning-rate 0 --qk-clip {threshold} --nproc 2 {CP} 2"
    product.train(folder, dataset, tmp_path / "out", options)
    found = tiny.read_weights(tmp_path / "out/final")
    for name, weight in reference.qk_clipped(folder, {attention: peaks.amax(0)}, threshold).items():
        if name.startswith(attention):
            torch.testing.assert_close(found[name], weight, rtol=1e-4, atol=0)


@pytest.mark.parametrize(
    ("recipe", "options"),
    [
        (ALL, f"--optimizer muon --muon-momentum 0.8 --qk-clip 2 --nproc 4 {PP} 2 {CP} 2"),
        (LORA, f"--nproc 2 {TP} 2"),
        (INDEXERS, "--nproc 2"),
    ],
)
def test_they_pass_verify(tmp_path, with_mtp, recipe, options):
    dataset = layouts.write_samples(tmp_path / "data.jsonl", [50, 1, 2, 3, 21])
    layouts.verifies(with_mtp("glm_moe_dsa"), dataset, recipe.options(), options)


@pytest.mark.parametrize(
    ("family", "options", "causes"),
    [
        ("glm_moe_dsa", "--tuner full --mtp-steps 2", ["--mtp-steps", "--mtp-loss-coef"]),
        ("glm_moe_dsa", "--tuner lora --mtp-steps 1", ["--mtp-steps"]),
        ("llama", "--tuner full --balance-loss-coef 1", ["--balance-loss-coef", "no experts"]),
        ("llama", "--tuner lora --router-z-loss-coef 1", ["--router-z-loss-coef", "no experts"]),
        ("glm_moe_dsa", "--tuner indexer --balance-loss-coef 1", ["--balance-loss-coef", "--tuner"]),
        ("glm_moe_dsa", "--tuner indexer --router-z-loss-coef 1", ["--router-z-loss-coef", "--tuner"]),
        ("glm_moe_dsa", "--tuner indexer --z-loss-coef 1", ["--z-loss-coef", "--tuner"]),
    ],
)
def test_a_loss_that_could_train_nothing_is_refused(tmp_path, llama, with_mtp, dataset, family, options, causes):
    folder = llama if family == "llama" else with_mtp(family)
    message = product.error(*product.training(folder, dataset, tmp_path / "out", options), status=2)
    assert all(cause in message for cause in causes), message
