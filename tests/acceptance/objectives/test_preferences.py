"""Preference tuning gives the updates of its formulas, with transformers computing the model."""

import math
from functools import partial

import pytest
import torch
from pytest import approx
from torch.nn.functional import logsigmoid

import objectives
import product
import reference
import tiny
from objectives import OFFLOAD, Peer, on_layouts

BETA = 0.3
LENGTHS = [40, 7, 22, 31]
DESIRABLE = [True, True, False, True]
KTO = dict(objective="kto", desirable_weight=1.5, undesirable_weight=0.6)


def margin(values):
    """Even entries are those of the chosen answers, and odd ones those of the rejected answers."""
    values = torch.stack(values)
    return values[0::2] - values[1::2]


def log_odds(logprob):
    return logprob - torch.log1p(-logprob.exp())


def pair_loss(peer, start, samples, objective, simpo_gamma=0.5, sft_coef=None):
    now = [peer.scores(sample) for sample in samples]
    gains = [new - old for new, old in zip(now, start.fixed_scores(samples), strict=True)]
    merits = [gain.sum() for gain in gains] if objective in ("dpo", "ipo") else [answer.mean() for answer in now]
    terms = {
        "dpo": -logsigmoid(BETA * margin([gain.sum() for gain in gains])),
        "ipo": (margin([gain.mean() for gain in gains]) - 1 / (2 * BETA)).square(),
        "simpo": -logsigmoid(BETA * margin([answer.mean() for answer in now]) - simpo_gamma),
        "orpo": -BETA * logsigmoid(margin([log_odds(answer.mean()) for answer in now])),
    }[objective]
    sft_coef = float(objective == "orpo") if sft_coef is None else sft_coef
    metrics = dict(margin=BETA * margin(merits).mean().item(), accuracy=(margin(merits) > 0).float().mean().item())
    return terms.mean() - sft_coef * torch.cat(now[0::2]).mean(), metrics


def mismatched(asking, answering):
    prompt, other = asking["labels"].count(-100), answering["labels"].count(-100)
    return {key: asking[key][:prompt] + answering[key][other:] for key in ("input_ids", "labels")}


def alike(sample):
    """Where answers share their few tokens, mismatched ones gain too, and the baseline leaves its floor of 0."""
    return {key: [token if token < 0 else 2 + token % 12 for token in tokens] for key, tokens in sample.items()}


def kto_loss(peer, start, samples, objective, desirable_weight=1, undesirable_weight=1, sft_coef=0):
    others = [mismatched(sample, samples[at - 1]) for at, sample in enumerate(samples)]
    gain = torch.cat(peer.fixed_scores(others)).sum() - torch.cat(start.fixed_scores(others)).sum()
    baseline = max(gain.item() / len(samples), 0)
    now, good = [peer.scores(sample) for sample in samples], torch.tensor(DESIRABLE)
    leads = (
        torch.stack([(new - old).sum() for new, old in zip(now, start.fixed_scores(samples), strict=True)]) - baseline
    )
    terms = torch.where(
        good, desirable_weight * (1 - (BETA * leads).sigmoid()), undesirable_weight * (1 - (-BETA * leads).sigmoid())
    )
    sft = -torch.cat([answer for answer, label in zip(now, DESIRABLE, strict=True) if label]).mean()
    return terms.mean() + sft_coef * sft, dict(kl=baseline)


def check(work, model, *options, tuner="lora", truth=None, resume=False, lengths=LENGTHS, **settings):
    """`settings` are options that the formula knows, and `options` are those that must not change the result."""
    adapter, tuning = objectives.starting_point(work, truth or model, tuner)
    is_kto = settings["objective"] == "kto"

    def two_steps(drawn):
        samples = list(map(alike, drawn)) if is_kto else drawn
        peer, start, metrics = Peer(truth or model, adapter), Peer(truth or model, adapter), []
        for _ in range(2):
            loss, more = (kto_loss if is_kto else pair_loss)(peer, start, samples, **settings)
            metrics.append(peer.step(loss) | more)
        return samples, peer, metrics

    _, (samples, peer, expected) = reference.without_ties(two_steps, lengths=lengths)
    if is_kto:
        assert expected[1]["kl"] > 0.1, "the baseline should matter"
        rows = [sample | dict(label=label) for sample, label in zip(samples, DESIRABLE, strict=True)]
    else:
        rows = objectives.as_pairs(samples)
    dataset = tiny.write_dataset(rows, work / "rows.jsonl")
    options = *tuning, objectives.SGD, "--beta", BETA, objectives.flags(settings), *options
    steps = objectives.train_two_steps(partial(product.train, model, dataset, work / "out", *options), resume)
    objectives.assert_metrics(steps, expected)
    peer.assert_reached_by(work / "out/final")


@pytest.mark.parametrize(
    "settings",
    [dict(objective="dpo"), dict(objective="ipo"), dict(objective="simpo", simpo_gamma=0.7), dict(objective="orpo")],
    ids=lambda settings: settings["objective"],
)
def test_each_pair_objective_follows_its_formula(tmp_path, model, settings):
    check(tmp_path, model("glm5_next"), **settings)


@pytest.mark.parametrize("objective", ["dpo", "orpo", "kto"])
def test_sft_coef_weighs_the_loss_of_the_preferred_answers(tmp_path, llama, objective):
    check(tmp_path, llama, "--micro-batch-tokens 50", objective=objective, sft_coef=0.4)


@on_layouts("one alone-recomputed dp2 pp2 cp2-ep2 tp2", slow="dp2-ep2 dp2-pp2 cp2-pp2-ep2")
def test_no_layout_changes_dpo(tmp_path, glm, layout):
    check(tmp_path, glm, layout, objective="dpo")


@on_layouts("one alone-recomputed dp2", slow="pp2 cp2-ep2 tp2 dp2-zero3 dp2-pp2")
def test_kto_takes_its_baseline_from_the_whole_step_on_any_layout(tmp_path, glm, layout):
    check(tmp_path, glm, layout, **KTO)


@pytest.mark.parametrize("lengths", [[40, 7], [40, 7, 5, 33, 9, 12]], ids=["one-pair", "three-pairs"])
def test_pairs_that_fit_no_micro_batch_and_do_not_divide_among_the_ranks_stay_pairs(tmp_path, llama, lengths):
    check(tmp_path, llama, "--nproc 2 --micro-batch-tokens 24", objective="orpo", lengths=lengths)


def test_the_reference_is_the_starting_adapter_after_a_resume(tmp_path, llama):
    check(tmp_path, llama, objective="dpo", resume=True)


@on_layouts("one dp2-zero3", slow="tp2 pp2")
@pytest.mark.parametrize("resume", [False, True], ids=["unbroken", "resumed"])
def test_the_reference_of_full_tuning_is_the_starting_weights(tmp_path, llama, layout, resume):
    check(tmp_path, llama, layout, tuner="full", objective="dpo", resume=resume)


@on_layouts("cp2-ep2", slow="one dp2-zero3")
def test_the_reference_of_full_tuning_has_the_starting_experts(tmp_path, glm, layout):
    check(tmp_path, glm, layout, tuner="full", objective="ipo")


@pytest.mark.parametrize(
    "options",
    [
        "--tuner full --router-bias-rate 0.1",
        "--tuner full --optimizer muon --qk-clip 1",
        "--tuner full --indexer-loss-coef 1",
        "--modules-to-save lm_head,embed_tokens",
        "--nora on --target-modules all-linear",
    ],
)
def test_nothing_that_a_step_changes_reaches_the_reference(tmp_path, glm, options):
    """The second step's rewards are the gains of the first checkpoint over the base, as `eval` scores the two."""
    samples = tiny.make_samples(0, lengths=LENGTHS)
    pairs, output = tiny.write_dataset(objectives.as_pairs(samples), tmp_path / "pairs.jsonl"), tmp_path / "out"
    train = partial(product.train, glm, pairs, output, "--objective dpo --learning-rate 1e-3", options)
    _, step = objectives.train_two_steps(train, resume=True)
    chosen = tiny.write_dataset(samples[0::2], tmp_path / "chosen.jsonl")
    trained = "--model" if "full" in options else "--adapter", output / "checkpoint-1"
    before, after = (product.report("eval --model", glm, "--dataset", chosen, *more) for more in ((), trained))
    gain = (before["loss"] - after["loss"]) * before["labelled_tokens"] / 2
    assert gain > 1 and step["chosen_reward"] == approx(0.1 * gain, rel=1e-3)


@pytest.mark.parametrize("tuner", ["lora", "full"])
def test_in_bfloat16_a_model_starts_level_with_its_reference(tmp_path, glm, tuner):
    pairs = tiny.write_dataset(objectives.as_pairs(tiny.make_samples(0, lengths=LENGTHS)), tmp_path / "pairs.jsonl")
    options = "--objective dpo --dtype bfloat16 --micro-batch-tokens 60 --tuner", tuner
    [step] = product.train(glm, pairs, tmp_path / "out", *options)
    assert (step["loss"], step["margin"]) == (approx(math.log(2), abs=1e-5), approx(0, abs=1e-5))


def test_dpo_trains_on_an_fp8_base(tmp_path, glm):
    fp8, truth = objectives.fp8_and_its_truth(tmp_path, glm)
    check(tmp_path, fp8, truth=truth, objective="dpo")


@pytest.mark.parametrize(
    ("tuner", "more"), [("lora", ""), ("full", "--offload activations,optimizer --nproc 2 --zero 3")]
)
def test_offloading_changes_neither_the_model_nor_its_reference(tmp_path, monkeypatch, glm, tuner, more):
    objectives.use_a_gpu(monkeypatch)
    check(tmp_path, glm, OFFLOAD, more, "--micro-batch-tokens 50", tuner=tuner, **KTO)
