"""Under sft, weights on rows, messages and tokens multiply their terms, and the mean is still over the labels."""

import pytest
import torch
from pytest import approx

import chats
import gloam
import objectives
import product
import reference
import tiny
from chats import say
from objectives import LAYOUTS, OFFLOAD, Peer, on_layouts

pytestmark = pytest.mark.usefixtures("warm_worker")


def weighed(samples):
    """Rows with weights on tokens, on the row, on both and on neither, and the samples that they stand for."""
    cycle = [1, -0.5, 0, 2.5, 0.25]
    tokens = [dict(weights=[cycle[at % 5] for at in range(len(sample["labels"]))]) for sample in samples]
    marks = [tokens[0], dict(weight=-1.5), tokens[2] | dict(weight=2), {}, dict(weight=0)]
    rows = [sample | mark for sample, mark in zip(samples, marks, strict=True)]
    meant = []
    for row in rows:
        weights = [row.get("weight", 1) * each for each in row.get("weights", [1] * len(row["labels"]))]
        labels = [label if weight else -100 for label, weight in zip(row["labels"], weights, strict=True)]
        meant.append(dict(input_ids=row["input_ids"], labels=labels, weights=weights))
    return rows, meant


def label_weights(sample):
    weights = sample.get("weights", [1] * len(sample["labels"]))
    return [weight for weight, label in zip(weights, sample["labels"], strict=True) if label != -100]


def weighted_loss(peer, samples):
    return -torch.cat([torch.tensor(label_weights(sample)) * peer.scores(sample) for sample in samples]).mean()


@pytest.fixture(scope="module")
def case(tmp_path_factory, model):
    """The options that name a model and its adapter, weighted rows, and the peer with its metrics after a step."""
    work, glm = tmp_path_factory.mktemp("weighed"), model("glm_moe_dsa")
    adapter, _ = objectives.starting_point(work, glm, "lora")
    peer = Peer(glm, adapter)
    samples, loss = reference.without_ties(lambda ss: weighted_loss(peer, weighed(ss)[1]), lengths=[41, 7, 22, 13, 9])
    rows, meant = weighed(samples)
    metrics = peer.step(loss) | dict(labelled_tokens=sum(len(label_weights(sample)) for sample in meant))
    return adapter, tiny.write_dataset(rows, work / "rows.jsonl"), meant, peer, metrics


def check_step(work, glm, case, *options):
    adapter, dataset, _, peer, metrics = case
    steps = product.train(glm, dataset, work, "--adapter", adapter, objectives.SGD, *options)
    objectives.assert_metrics(steps, [metrics])
    peer.assert_reached_by(work / "final")


@on_layouts("one dp2 pp2 cp2-ep2 tp2", slow="alone-recomputed cp2-pp2-ep2")
def test_weights_stay_with_their_tokens_when_packed_and_spread(tmp_path, glm, case, layout):
    check_step(tmp_path, glm, case, "--micro-batch-tokens 36", layout)


def test_weights_reach_a_gpu(tmp_path, monkeypatch, glm, case):
    objectives.use_a_gpu(monkeypatch)
    check_step(tmp_path, glm, case, OFFLOAD, "--micro-batch-tokens 36")


@pytest.mark.parametrize("with_logprobs", [False, True], ids=["dp2", "with-logprobs"])
def test_eval_gives_the_weighted_loss(tmp_path, glm, case, with_logprobs):
    adapter, dataset, *_, metrics = case
    more = ["--logprobs", tmp_path / "logprobs.jsonl"] if with_logprobs else [LAYOUTS["dp2"]]
    found = product.report("eval --model", glm, "--adapter", adapter, "--dataset", dataset, *more)
    assert (found["loss"], found["labelled_tokens"]) == (approx(metrics["loss"], rel=1e-4), metrics["labelled_tokens"])


def test_a_runs_evaluation_gives_the_weighted_loss(tmp_path, glm, case):
    adapter, dataset, *_, metrics = case
    product.train(glm, dataset, tmp_path, "--adapter", adapter, "--learning-rate 0 --eval-dataset", dataset)
    assert objectives.evaluations(tmp_path, "eval_loss") == dict.fromkeys([0, 1], approx(metrics["loss"], rel=1e-4))


def test_preview_shows_weights_and_no_label_where_they_are_zero(glm, case):
    _, dataset, meant, *_ = case
    shown = product.preview(glm, dataset)
    assert [sample["labels"] for sample in shown] == [sample["labels"] for sample in meant]
    assert list(map(label_weights, shown)) == list(map(label_weights, meant))
    text = product.run("preview --model", glm, "--dataset", dataset)
    assert "at weights from -0.5 to 2.5" in text and "at weight -1.5" in text


@pytest.mark.parametrize("layout", [{}, dict(nproc=2, context_parallel=2)], ids=["one", "cp2"])
def test_an_engine_takes_weighted_rows(tmp_path, glm, case, layout):
    adapter, dataset, meant, peer, metrics = case
    rows = objectives.read_lines(dataset)
    options = dict(dtype="float32", device="cpu", optimizer="sgd", max_grad_norm=0, threads=1)
    with gloam.Engine(model=glm, adapter=adapter, **options, **layout) as engine:
        assert list(map(label_weights, engine.tokenize(rows))) == list(map(label_weights, meant))
        assert engine.backward(rows) == approx(metrics["loss"], rel=1e-4)
        engine.step(learning_rate=objectives.RATE)
        engine.save(tmp_path / "saved")
    peer.assert_reached_by(tmp_path / "saved")


def test_a_messages_weight_covers_its_turn_and_multiplies_the_rows(tmp_path):
    model, tokenizer = chats.base_model(tmp_path / "model", chats.CHATML)
    turns = {"Five.": -0.5, "Three.": 0, "Four.": None}
    messages, ids, weights = [], [], []
    for answer, weight in turns.items():
        messages += [say("user", "Two and two?"), say("assistant", answer, weight=weight)]
        pieces = "<|im_start|>user\nTwo and two?<|im_end|>\n<|im_start|>assistant\n", answer + "<|im_end|>", "\n"
        for piece, each in zip(pieces, [0, 3 * (1 if weight is None else weight), 0], strict=True):
            ids += tokenizer.encode(piece, add_special_tokens=False)
            weights += [each] * (len(ids) - len(weights))
    meant = dict(input_ids=ids, labels=[i if w else -100 for i, w in zip(ids, weights, strict=True)], weights=weights)
    dataset = tiny.write_dataset([dict(messages=messages, weight=3)], tmp_path / "rows.jsonl")
    [shown] = product.preview(model, dataset)
    assert (chats.taught(tokenizer, shown), label_weights(shown)) == (
        chats.taught(tokenizer, meant),
        label_weights(meant),
    )

    adapter, tuning = objectives.starting_point(tmp_path, model, "lora")
    peer = Peer(model, adapter)
    for _ in ("tokenized", "cached"):
        steps = product.train(model, dataset, tmp_path / "out", *tuning, objectives.SGD, "--overwrite")
    objectives.assert_metrics(steps, [peer.step(weighted_loss(peer, [meant]))])
    peer.assert_reached_by(tmp_path / "out/final")


def test_truncation_cuts_weights_with_their_tokens(tmp_path, llama):
    rows, meant = weighed(tiny.make_samples(0, lengths=[20, 7, 22, 13, 9]))
    dataset = tiny.write_dataset(rows, tmp_path / "rows.jsonl")
    found = product.report("eval --max-length 12 --overlong truncate --model", llama, "--dataset", dataset)
    cut = [{key: values[:12] for key, values in sample.items()} for sample in meant]
    assert found["loss"] == approx(weighted_loss(Peer(llama), cut).item(), rel=1e-4)
