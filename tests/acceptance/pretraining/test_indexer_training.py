"""The indexers' loss and recall, and giving indexers to a dense model."""

import pytest
import torch
from pytest import approx

import checks
import layouts
import product
import recipe_reference
import reference
import tiny
from layouts import CP, PP, TP


@pytest.mark.parametrize("options", ["--recompute none", "--recompute layer --micro-batch-tokens 150"])
@pytest.mark.parametrize("dense", [False, True])
def test_an_indexer_step_has_the_reference_gradients(tmp_path, glm, dense, options):
    checks.indexer_step(tmp_path, glm, options, dense=dense)


@pytest.mark.parametrize(
    ("dense", "layout"),
    [(False, ""), (True, ""), (False, f"--nproc 4 {TP} 2 {CP} 2 --recompute layer"), (True, f"--nproc 3 {TP} 3")],
)
def test_a_pooled_indexer_step_has_the_reference_gradients(tmp_path, model, dense, layout):
    folder = model("glm5_next")
    checks.sgd_step(
        tmp_path,
        folder,
        folder,
        lambda ss: recipe_reference.pooled_indexer_gradients(folder, ss, dense),
        "--tuner indexer",
        "--dense-warmup" if dense else "",
        layout,
        tolerance=3e-2,  # See checks.indexer_step.
        lengths=[131, 3, 22],
    )


def test_beside_the_language_loss_neither_reaches_the_other(tmp_path, glm):
    indexer_losses = []

    def gradients(samples):
        loss, grads = reference.full_gradients(glm, samples)
        indexer_loss, indexer_grads = reference.indexer_gradients(glm, samples, dense=False)
        indexer_losses.append(indexer_loss)
        return loss, grads | {name: 0.25 * grad for name, grad in indexer_grads.items()}

    checks.sgd_step(tmp_path, glm, glm, gradients, "--tuner full --indexer-loss-coef 0.25", tolerance=3e-2)
    assert product.steps(tmp_path / "out")[0]["indexer_loss"] == approx(indexer_losses[-1], rel=1e-4)


@pytest.mark.parametrize(
    ("lengths", "options"),
    [
        ([70, 30, 21], f"--tuner full --indexer-loss-coef 1 --nproc 4 {PP} 2 {TP} 2 --no-sequence-parallel"),
        ([45], "--tuner indexer --nproc 2 --zero 3"),  # One rank has no rows.
    ],
)
def test_the_indexers_training_passes_verify(tmp_path, glm, lengths, options):
    layouts.verifies(glm, layouts.write_samples(tmp_path / "data.jsonl", lengths), options)


def test_samples_need_no_labels(tmp_path, glm):
    labelled = layouts.write_samples(tmp_path / "labelled.jsonl", [40, 20])
    unlabelled = layouts.write_samples(tmp_path / "unlabelled.jsonl", [40, 20], unlabelled=(0, 1))
    for dataset in (labelled, unlabelled):
        product.train(glm, dataset, tmp_path / dataset.stem, "--tuner indexer")
    checks.assert_same_bits(tmp_path / "unlabelled/final", tmp_path / "labelled/final")


@pytest.mark.parametrize(("family", "layout"), [("glm_moe_dsa", f"--nproc 4 {TP} 2 {CP} 2"), ("glm5_next", "")])
def test_the_logged_recall_equals_the_reference(tmp_path, model, family, layout):
    samples, recalls = reference.without_ties(lambda ss: recipe_reference.dense_recalls(model(family), ss))
    dataset = tiny.write_dataset(samples, tmp_path / "data.jsonl")
    [step] = product.train(model(family), dataset, tmp_path / "out", "--tuner indexer --dense-warmup", layout)
    assert step["indexer_recall"] == approx(recalls, rel=1e-4)


@pytest.mark.parametrize(
    ("family", "options", "cause"),
    [
        ("glm4_moe_lite", "--tuner indexer", "--model-type glm_moe_dsa"),
        ("glm4_moe_lite", "--tuner full --indexer-loss-coef 1", "no indexer"),
        ("glm4_moe_lite", "--tuner full --dense-warmup", "no indexer"),
        ("glm_moe_dsa", "--tuner lora --indexer-loss-coef 1", "--tuner full"),
        ("glm_moe_dsa", "--tuner indexer --indexer-loss-coef 0", "nothing"),
    ],
)
def test_options_that_cannot_train_an_indexer_are_refused(tmp_path, model, dataset, family, options, cause):
    assert cause in product.error(*product.training(model(family), dataset, tmp_path / "out", options), status=2)


def test_a_dense_model_gets_fresh_indexers(tmp_path, model):
    dense = recipe_reference.write_with_mtp(model("glm4_moe_lite"), tmp_path / "dense")
    sparse = tmp_path / "sparse"
    shape = "--index-topk 16 --index-n-heads 24 --index-head-dim 16 --index-pattern FSF"
    product.run("export --model-type glm_moe_dsa --model", dense, "--output-dir", sparse, shape)
    before, after = tiny.read_weights(dense), tiny.read_weights(sparse)
    torch.testing.assert_close({name: after[name] for name in before}, before, atol=0, rtol=0)
    assert {name.split(".indexer.")[0] for name in after.keys() - before.keys()} == {
        f"model.layers.{layer}.self_attn" for layer in (0, 2, 3)
    }
    checks.logprobs_match(tmp_path, sparse, reference.load(dense), "--dense-warmup")
    checks.logprobs_match(tmp_path, sparse, reference.load(dense), lengths=[16])
    dataset = layouts.write_samples(tmp_path / "data.jsonl", [60])
    options = "--tuner indexer --dense-warmup --learning-rate 0.01 --max-steps 10"
    first, *_, last = product.train(sparse, dataset, tmp_path / "out", options)
    assert last["loss"] < first["loss"]
    checks.logprobs_match(tmp_path, tmp_path / "out/final", reference.load(tmp_path / "out/final"), lengths=[30])


@pytest.mark.parametrize(("family", "cause"), [("llama", "dense latent attention"), ("deepseek_v3", "q_lora_rank")])
def test_a_model_that_cannot_take_indexers_is_refused(tmp_path, model, family, cause):
    assert cause in product.error(
        "export --model-type glm_moe_dsa --model", model(family), "--output-dir", tmp_path / "o"
    )
