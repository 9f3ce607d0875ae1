"""Comparisons of gloam with the reference, shared by the tests. `options` must never change the result."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from pytest import approx

import product
import reference
import tiny
from tiny import Sample, Tensors

RATE = 10.0  # It is large, so that an SGD update stands clear of the weight's own rounding.


def assert_moved(before: Tensors, after: Tensors, updates: Tensors, tolerance: float) -> None:
    """Every tensor moved by its update, and a tensor with no update is bit for bit what it was."""
    assert after.keys() == before.keys(), sorted(after.keys() ^ before.keys())[:8]
    wrong = {}
    for name, start in before.items():
        update = updates.get(name, torch.zeros_like(start))
        error = (after[name].float() - start - update).norm()
        if not error <= (tolerance * update.norm() + 3e-7 * start.norm() if name in updates else 0):
            wrong[name] = f"{error / update.norm():.2g}"
    assert not wrong, f"{len(wrong)} of {len(before)} tensors moved wrongly (relative error): {wrong}"


def assert_same_bits(found: Path, expected: Path) -> None:
    torch.testing.assert_close(tiny.read_weights(found), tiny.read_weights(expected), atol=0, rtol=0)


def flat(tensors: Tensors) -> torch.Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors.values()]).double()


def logprobs_match(
    work: Path, model: Path, truth: torch.nn.Module, *options: object, lengths: list[int] = tiny.LENGTHS
) -> None:
    with torch.no_grad():
        samples, expected = reference.without_ties(
            lambda ss: [reference.logprobs(truth, s) for s in ss], lengths=lengths
        )
    found = product.logprobs(model, tiny.write_dataset(samples, work / "eval.jsonl"), *options)
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)


def sgd_step(
    work: Path,
    model: Path,
    start: Path,
    gradients,
    *options: object,
    tolerance: float = 2e-3,
    lengths: list[int] = tiny.LENGTHS,
) -> None:
    samples, (loss, grads) = reference.without_ties(gradients, lengths=lengths)
    dataset = tiny.write_dataset(samples, work / "data.jsonl")
    [step] = product.train(model, dataset, work / "out", "--optimizer sgd --learning-rate", RATE, *options)
    assert step["loss"] == approx(loss, rel=1e-4)
    updates = {name: -RATE * grad for name, grad in grads.items()}
    assert_moved(tiny.read_weights(start), tiny.read_weights(work / "out/final"), updates, tolerance)
    assert step["grad_norm"] == approx(flat(grads).norm().item(), rel=tolerance / 2)


def full_step(work: Path, model: Path, *options: object) -> None:
    sgd_step(work, model, model, lambda ss: reference.full_gradients(model, ss), "--tuner full", *options)


def lora_step(work: Path, model: Path, *options: object, truth: Path | None = None) -> None:
    adapter = tiny.write_adapter(reference.load(truth or model), work / "adapter")
    factors = tiny.read_weights(adapter)
    sgd_step(
        work,
        model,
        adapter,
        lambda ss: reference.adapter_gradients(truth or model, factors, ss),
        "--tuner lora --adapter",
        adapter,
        *options,
    )


def indexer_step(work: Path, model: Path, *options: object, dense: bool = False) -> None:
    """The tolerance is wide because a few of the many ReLU inputs always lie within rounding of zero."""
    sgd_step(
        work,
        model,
        model,
        lambda ss: reference.indexer_gradients(model, ss, dense),
        "--tuner indexer",
        "--dense-warmup" if dense else "",
        *options,
        tolerance=3e-2,
    )


def three_steps(work: Path, model: Path, muon: dict[str, list[int]], *options: object) -> None:
    """With clipping and weight decay. The samples are short, since every step must be free of near ties."""
    samples, (losses, updates) = reference.without_ties(lambda ss: reference.trajectory(model, ss, muon), longest=50)
    dataset = tiny.write_dataset(samples, work / "data.jsonl")
    steps = product.train(model, dataset, work / "out", "--tuner full", reference.STEPS, *options)
    assert [step["loss"] for step in steps] == approx(losses, rel=2e-4)
    assert_moved(tiny.read_weights(model), tiny.read_weights(work / "out/final"), updates, tolerance=1e-2)


def adamw_steps(work: Path, model: Path, *options: object) -> None:
    three_steps(work, model, {}, "--optimizer adamw", *options)


def muon_steps(work: Path, model: Path, *options: object, split: bool) -> None:
    config = tiny.text_config(model)
    content, rope, value = (config[f"{part}_head_dim"] for part in ("qk_nope", "qk_rope", "v"))
    head = {"q_b_proj": [content + rope], "kv_b_proj": [content, value]} if split else {}
    muon = {
        name: head.get(name.split(".")[-2], []) * config["num_attention_heads"] or [len(weight)]
        for name, weight in tiny.read_weights(model).items()
        if "_proj" in name and ".indexer." not in name
    }
    three_steps(work, model, muon, "--optimizer muon", "--muon-split" if split else "--no-muon-split", *options)


def clipping(work: Path, model: Path) -> tuple[list[Sample], Tensors, Callable[..., list[dict]]]:
    """Samples, each head's largest logit on them, and a run on them in which only QK-Clip moves a weight."""
    truth = reference.load(model).requires_grad_(False)
    samples, _ = reference.without_ties(lambda ss: reference.loss(truth, ss))
    run = partial(
        product.train,
        model,
        tiny.write_dataset(samples, work / "data.jsonl"),
        work / "out",
        "--tuner full --optimizer muon --learning-rate 0",
    )
    return samples, reference.max_logits(model, samples), run


def qk_clip_step(work: Path, model: Path, *options: object) -> None:
    """Half of the heads pass the threshold. Their rows are scaled, and nothing else moves."""
    _, peaks, run = clipping(work, model)
    logits = torch.cat(list(peaks.values()))
    threshold = logits.quantile(0.5).item()
    [step] = run("--qk-clip", threshold, *options)
    assert step["max_attention_logit"] == approx(logits.max().item(), rel=1e-4)
    torch.testing.assert_close(
        tiny.read_weights(work / "out/final"), reference.qk_clipped(model, peaks, threshold), rtol=1e-4, atol=0
    )


def qk_clip_lasts(work: Path, model: Path, *options: object, tolerance: float = 1e-3) -> None:
    """The first attention layer's heads end at the threshold. Later layers see their input change.

    The second step would undo a clip that had missed the optimizer's master weights.
    """
    samples, peaks, run = clipping(work, model)
    first = next(iter(peaks))
    threshold = peaks[first].min().item() / 2
    run("--max-steps 2 --qk-clip", threshold, *options)
    clipped = reference.max_logits(work / "out/final", samples)[first]
    assert clipped.tolist() == approx([threshold] * len(clipped), rel=tolerance)
