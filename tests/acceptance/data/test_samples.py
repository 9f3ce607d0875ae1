"""Awkward lengths and labels, and what packing must not mix."""

import math

import pytest
import torch
from pytest import approx

import checks
import product
import reference
import tiny

FORMS = ["--attention absorbed", "--attention expanded", "--attention absorbed --kernels reference"]


def transformers_loss(model, samples) -> torch.Tensor:
    """transformers' own loss, as its Trainer weighs the samples of a step."""
    labelled = sum(label != -100 for sample in samples for label in sample["labels"][1:])
    rows = [{key: torch.tensor([tokens]) for key, tokens in sample.items()} for sample in samples]
    return sum(model(**row, num_items_in_batch=labelled, use_cache=False).loss for row in rows)


def step_matches(work, llama, samples, *options) -> float:
    model = reference.load(llama)
    loss = transformers_loss(model, samples)
    loss.backward()
    updates = {name: -checks.RATE * grad for name, grad in reference.gradients_on_disk(model).items()}
    dataset = tiny.write_dataset(samples, work / "data.jsonl")
    [step] = product.train(
        llama, dataset, work / "out", "--tuner full --optimizer sgd --learning-rate", checks.RATE, *options
    )
    assert step["loss"] == approx(loss.item(), rel=1e-4)
    checks.assert_moved(tiny.read_weights(llama), tiny.read_weights(work / "out/final"), updates, tolerance=2e-3)
    return loss.item()


@pytest.mark.parametrize("packing", ["--micro-batch-tokens 1", "--micro-batch-tokens 4096"])
@pytest.mark.parametrize("form", FORMS)
def test_lengths_around_the_top_k_have_the_right_gradients(tmp_path, glm, form, packing):
    k = tiny.read_config(glm)["index_topk"]
    checks.sgd_step(
        tmp_path,
        glm,
        glm,
        lambda ss: reference.full_gradients(glm, ss),
        "--tuner full",
        form,
        packing,
        lengths=[1, k + 1, 2, k - 1, k, 1],
    )


def test_sample_of_one_token_has_a_line_with_no_logprob(tmp_path, glm):
    checks.logprobs_match(tmp_path, glm, reference.load(glm), lengths=[1, 2, 1])


@pytest.mark.parametrize("family", ["glm_moe_dsa", "llama"])
def test_changing_a_packed_sample_leaves_its_neighbours_alone(tmp_path, model, family):
    truth = reference.load(model(family)).requires_grad_(False)
    (left, middle, right), _ = reference.without_ties(lambda ss: reference.loss(truth, ss), lengths=[40, 33, 50])
    other = {"input_ids": middle["input_ids"][:3:-1]}
    before, after = (
        product.logprobs(model(family), tiny.write_dataset([left, between, right], tmp_path / "data.jsonl"))
        for between in (middle, other)
    )
    torch.testing.assert_close(after[::2], before[::2], atol=2e-5, rtol=0)  # Rows move, so tiles may round otherwise.


@pytest.mark.parametrize("packing", ["--micro-batch-tokens 1", "--micro-batch-tokens 4096"])
def test_every_label_weighs_the_same_in_samples_of_0_2_and_100(tmp_path, llama, packing):
    samples = tiny.make_samples(0, lengths=[20, 30, 120])
    for sample, count in zip(samples, [0, 2, 100], strict=True):
        prompt = len(sample["input_ids"]) - count
        sample["labels"] = [-100] * prompt + sample["input_ids"][prompt:]
    step_matches(tmp_path, llama, samples, packing)


def test_labels_need_not_be_the_ids(tmp_path, llama):
    samples = [sample | {"labels": sample["labels"][::-1]} for sample in tiny.make_samples(0)]
    loss = step_matches(tmp_path, llama, samples)
    logprobs = tmp_path / "logprobs.jsonl"
    report = product.report("eval --model", llama, "--dataset", tmp_path / "data.jsonl", "--logprobs", logprobs)
    assert report["loss"] == approx(loss, rel=1e-4)


def test_eval_reports_the_mean_over_all_tokens_of_all_files(tmp_path, llama, dataset):
    bare = [{"input_ids": sample["input_ids"]} for sample in tiny.make_samples(1)]
    samples = tiny.make_samples(0) + [sample | {"labels": sample["input_ids"]} for sample in bare]
    loss = transformers_loss(reference.load(llama), samples).item()
    second = tiny.write_dataset(bare, tmp_path / "bare.jsonl")
    assert (
        product.report("eval --micro-batch-tokens 50 --model", llama, "--dataset", dataset, "--dataset", second)
        == {
            "loss": approx(loss, rel=1e-5),
            "perplexity": approx(math.exp(loss), rel=1e-4),
            "token_accuracy": approx(0, abs=0.02),  # The model is random.
            "samples": len(samples),
            "tokens": sum(len(sample["input_ids"]) for sample in samples),
            "labelled_tokens": sum(label != -100 for sample in samples for label in sample["labels"][1:]),
        }
    )
