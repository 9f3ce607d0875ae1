"""Schedules, clipping and decay, and steps that must change nothing."""

import json

import pytest
import torch
import transformers
from pytest import approx
from transformers import optimization

import checks
import product
import reference
import tiny

STEPS, PEAK, FLOOR = 12, 0.01, 0.002
SCHEDULES = {
    "constant --warmup-steps 3": lambda o: transformers.get_constant_schedule_with_warmup(o, 3),
    "linear --warmup-steps 3": lambda o: transformers.get_linear_schedule_with_warmup(o, 3, STEPS),
    "linear --warmup-steps 20": lambda o: transformers.get_linear_schedule_with_warmup(o, 20, STEPS),
    f"linear --min-learning-rate {FLOOR}": lambda o: transformers.get_polynomial_decay_schedule_with_warmup(
        o, 0, STEPS, FLOOR
    ),
    "cosine --warmup-ratio 0.2": lambda o: transformers.get_cosine_schedule_with_warmup(o, 3, STEPS),
    f"cosine --warmup-steps 2 --min-learning-rate {FLOOR}": lambda o: (
        optimization.get_cosine_with_min_lr_schedule_with_warmup(o, 2, STEPS, min_lr=FLOOR)
    ),
    "wsd --warmup-steps 2 --decay-ratio 0.5": lambda o: transformers.get_wsd_schedule(
        o, 2, 6, STEPS, decay_type="linear"
    ),
    f"wsd --decay-ratio 0.3 --min-learning-rate {FLOOR}": lambda o: transformers.get_wsd_schedule(
        o, 0, 4, STEPS, decay_type="linear", min_lr_ratio=FLOOR / PEAK
    ),
}
GOOD, ALSO_GOOD = {"input_ids": [5, 6, 7, 8]}, {"input_ids": [9, 10, 11]}
UNLABELLED = {"input_ids": [5, 6, 7], "labels": [5, -100, -100]}  # Nothing predicts a first token.
POISON = 200
POISONED = {"input_ids": [5, POISON, 7]}
ONE_BY_ONE = "--learning-rate 0.01 --batch-size 1"


@pytest.fixture(scope="module")
def poisoned_model(tmp_path_factory):
    """Its loss is finite, unless a sample holds the token POISON."""
    work = tmp_path_factory.mktemp("poisoned")
    source = tiny.write_model("llama", work / "source", tie_word_embeddings=False)
    table = tiny.read_weights(source)["model.embed_tokens.weight"].clone()
    table[POISON] = torch.inf
    return tiny.write_variant(source, work / "model", {"model.embed_tokens.weight": table})


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_schedule_gives_the_rates_and_losses_of_transformers(tmp_path, llama, schedule):
    samples, model = tiny.make_samples(0, lengths=[12]), reference.load(llama)
    optimizer = torch.optim.SGD(model.parameters(), lr=PEAK)
    scheduler, rates, losses = SCHEDULES[schedule](optimizer), [], []
    for _ in range(STEPS):
        optimizer.zero_grad()
        (loss := reference.loss(model, samples)).backward()
        rates += scheduler.get_last_lr()
        losses.append(loss.item())
        optimizer.step()
        scheduler.step()
    dataset = tiny.write_dataset(samples, tmp_path / "data.jsonl")
    steps = product.train(
        llama,
        dataset,
        tmp_path / "out",
        "--tuner full --optimizer sgd --max-steps",
        STEPS,
        "--learning-rate",
        PEAK,
        "--lr-scheduler",
        schedule,
    )
    assert [step["learning_rate"] for step in steps] == approx(rates, rel=1e-9)
    assert [step["loss"] for step in steps] == approx(losses, rel=2e-4)


@pytest.mark.parametrize("limit_over_norm", [0.25, 4])
def test_sgd_clips_by_the_global_norm_and_decays_only_matrices(tmp_path, llama, dataset, limit_over_norm):
    model = reference.load(llama)
    reference.loss(model, tiny.make_samples(0)).backward()
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters()]).item()
    torch.nn.utils.clip_grad_norm_(model.parameters(), limit_over_norm * norm)
    groups = [dict(params=[weight], weight_decay=0.001 if weight.ndim >= 2 else 0) for weight in model.parameters()]
    torch.optim.SGD(groups, lr=checks.RATE).step()

    [step] = product.train(
        llama,
        dataset,
        tmp_path / "out",
        "--tuner full --optimizer sgd --weight-decay 0.001 --learning-rate",
        checks.RATE,
        "--max-grad-norm",
        limit_over_norm * norm,
    )
    assert step["grad_norm"] == approx(norm, rel=1e-3)
    before = tiny.read_weights(llama)
    updates = {name: weight.detach() - before[name] for name, weight in model.named_parameters()}
    checks.assert_moved(before, tiny.read_weights(tmp_path / "out/final"), updates, tolerance=2e-3)


@pytest.mark.parametrize("bad", [UNLABELLED, POISONED], ids=["no label", "non-finite loss"])
def test_bad_step_is_reported_and_leaves_no_trace_in_the_weights(tmp_path, poisoned_model, bad):
    rows = [GOOD, bad, bad, ALSO_GOOD, bad, GOOD]
    dataset, output = tiny.write_dataset(rows, tmp_path / "bad.jsonl"), tmp_path / "bad"
    said = product.messages(
        *product.training(poisoned_model, dataset, output, ONE_BY_ONE, "--weight-decay 1 --max-steps 6")
    )
    assert all(f"step {step} changes nothing" in said for step in (2, 3, 5))
    lines = [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]
    assert [(line["step"], "loss" in line) for line in lines] == [(at, row != bad) for at, row in enumerate(rows, 1)]

    clean = tiny.write_dataset([GOOD, ALSO_GOOD, GOOD], tmp_path / "clean.jsonl")
    product.train(poisoned_model, clean, tmp_path / "clean", ONE_BY_ONE, "--weight-decay 1 --max-steps 3")
    checks.assert_same_bits(output / "final", tmp_path / "clean/final")


def test_non_finite_steps_in_a_row_end_the_run_before_any_reaches_a_checkpoint(tmp_path, poisoned_model):
    dataset, output = tiny.write_dataset([GOOD] + [POISONED] * 20, tmp_path / "data.jsonl"), tmp_path / "out"
    message = product.error(
        *product.training(poisoned_model, dataset, output, ONE_BY_ONE, "--max-steps 21 --save-steps 1")
    )
    assert "step 4" in message
    assert "non-finite" in message
    assert not (output / "final").exists()
    checks.assert_same_bits(output / "checkpoint-3", output / "checkpoint-1")


def test_non_finite_loss_on_one_rank_stops_the_step_on_all(tmp_path, poisoned_model):
    options = "--learning-rate 0.01 --batch-size 2 --nproc 2"
    bad = tiny.write_dataset([GOOD, POISONED, GOOD, ALSO_GOOD], tmp_path / "bad.jsonl")
    said = product.messages(*product.training(poisoned_model, bad, tmp_path / "bad", options, "--max-steps 2"))
    assert said.count("step 1 changes nothing") == 1
    clean = tiny.write_dataset([GOOD, ALSO_GOOD], tmp_path / "clean.jsonl")
    product.train(poisoned_model, clean, tmp_path / "clean", options)
    checks.assert_same_bits(tmp_path / "bad/final", tmp_path / "clean/final")


def test_eval_refuses_to_report_a_non_finite_loss(tmp_path, poisoned_model):
    dataset = tiny.write_dataset([GOOD, POISONED], tmp_path / "data.jsonl")
    assert "not finite" in product.error("eval --model", poisoned_model, "--dataset", dataset)


def test_dataset_without_a_label_is_refused(tmp_path, llama):
    dataset = tiny.write_dataset([UNLABELLED, {"input_ids": [5]}], tmp_path / "data.jsonl")
    assert "no token of the dataset carries loss" in product.error(*product.training(llama, dataset, tmp_path / "out"))
