"""`gloam.Engine`: its results against transformers, and what it refuses."""

import pytest
import torch
from pytest import approx

import checks
import files
import gloam
import product
import reference
import tiny

pytestmark = pytest.mark.usefixtures("warm_worker")

SGD = dict(dtype="float32", device="cpu", optimizer="sgd", max_grad_norm=0, weight_decay=0, threads=1)
LAYOUTS = {
    "one": dict(micro_batch_tokens=50, recompute="layer"),
    "tp2": dict(nproc=2, tensor_parallel=2),
    "pp2-cp2": dict(nproc=4, pipeline_parallel=2, context_parallel=2, expert_parallel=2),
}
QUESTION = {"messages": [{"role": "user", "content": "What is the gloaming?"}]}


def own_loss(logprobs):
    return sum((at + 1) * row.mean().square() for at, row in enumerate(logprobs)) / 100


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_a_loss_written_in_python(tmp_path, glm, layout):
    adapter = tiny.write_adapter(reference.load(glm), tmp_path / "adapter")
    leaves = {name: tensor.clone().requires_grad_() for name, tensor in tiny.read_weights(adapter).items()}
    peer = reference.attach(reference.load(glm).requires_grad_(False), leaves)
    samples, (own, sft) = reference.without_ties(
        lambda drawn: (own_loss([reference.logprobs(peer, s) for s in drawn]), reference.loss(peer, drawn[1:3]))
    )
    (own + sft).backward()
    with gloam.Engine(model=glm, adapter=adapter, **SGD, **layout) as engine:
        assert own_loss(engine.logprobs(samples)).item() == approx(own.item(), rel=1e-4)
        assert engine.backward(samples, own_loss) == approx(own.item(), rel=1e-4)
        assert engine.backward(samples[1:3]) == approx(sft.item(), rel=1e-4)
        metrics = engine.step(learning_rate=1.0)
        assert own_loss(engine.logprobs(samples, starting_values=True)).item() == approx(own.item(), rel=1e-4)
        engine.save(tmp_path / "saved")
    updates = {name: -leaf.grad for name, leaf in leaves.items()}
    checks.assert_moved(tiny.read_weights(adapter), tiny.read_weights(tmp_path / "saved"), updates, tolerance=2e-3)
    assert metrics["grad_norm"] == approx(checks.flat(updates).norm().item(), rel=1e-3)
    assert (metrics["step"], metrics["loss"]) == (1, approx((own + sft).item(), rel=1e-4))


@pytest.mark.parametrize("layout", [{}, dict(nproc=2, zero=3)], ids=["one", "zero3"])
def test_answers_come_from_the_weights_as_they_are_now(chat_model, layout):
    with gloam.Engine(model=chat_model, tuner="full", **SGD, **layout) as engine:
        [first] = engine.generate([QUESTION], 3, max_new_tokens=6, seed=1)
        engine.backward([first[0].row])
        engine.step(learning_rate=0.001)
        [answers] = engine.generate([QUESTION], 3, max_new_tokens=6, temperature=0.8)
        scored = engine.logprobs([answer.row for answer in answers], temperature=0.8)
        [again] = engine.generate([QUESTION], 3, max_new_tokens=6, temperature=0.8)
        [trained] = engine.logprobs([first[0].row])
    for answer, row in zip(answers, scored, strict=True):
        torch.testing.assert_close(answer.logprobs, row[-len(answer.ids) :], atol=2e-4, rtol=0)
        assert answer.message["role"] == "assistant"
    assert trained[-len(first[0].ids) :].sum() > first[0].logprobs.sum() + 1
    assert [answer.ids for answer in again] != [answer.ids for answer in answers]


def test_conversations_get_the_tokens_and_labels_of_training(tmp_path, chat_model):
    rows = [
        QUESTION | {"messages": [*QUESTION["messages"], {"role": "assistant", "content": "Dusk."}]},
        {"text": "Eve"},
    ]
    expected = product.preview(chat_model, tiny.write_dataset(rows, tmp_path / "rows.jsonl"))
    with gloam.Engine(model=chat_model) as engine:
        assert engine.tokenize(rows) == [{key: row[key] for key in ("input_ids", "labels")} for row in expected]
        engine.backward(rows)
        engine.step()
        engine.save(tmp_path / "adapter")
        found = engine.logprobs(rows)
    saved = product.logprobs(chat_model, tmp_path / "rows.jsonl", "--adapter", tmp_path / "adapter")
    torch.testing.assert_close(found, saved, atol=1e-4, rtol=0)


def test_a_saved_state_goes_on_to_the_same_bits(tmp_path, llama):
    samples = tiny.make_samples(0, longest=20)

    def go_on(engine, folder):
        [[answer]] = engine.generate(samples[:1], temperature=1, max_new_tokens=5)
        engine.backward([answer.row])
        assert engine.step()["step"] == 2
        engine.save(folder)

    with gloam.Engine(model=llama, threads=1) as engine:
        engine.backward(samples)
        engine.step()
        for _ in range(2):
            engine.generate(samples[:1], temperature=1, max_new_tokens=5)
        engine.save_state(tmp_path / "state")
        go_on(engine, tmp_path / "straight")
    with gloam.Engine(model=llama, threads=1) as engine:
        engine.backward(samples[:1])
        engine.load_state(tmp_path / "state")
        with pytest.raises(gloam.Error, match="at least 1"):
            engine.generate(samples[:1], 0)
        go_on(engine, tmp_path / "resumed")
    checks.assert_same_bits(tmp_path / "resumed", tmp_path / "straight")


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_refused_call_says_why_and_changes_nothing(tmp_path, llama, ranks):
    one = tiny.make_samples(0, longest=12)[0]
    before = files.contents(llama)
    with gloam.Engine(model=llama, nproc=ranks, max_length=12, tuner="full", **SGD) as engine:
        refusals = {
            "Call `backward` first": engine.step,
            "there are no rows": lambda: engine.logprobs([]),
            "must be a list of rows": lambda: engine.logprobs(one),
            r"rows\[1\].*256": lambda: engine.backward([one, {"input_ids": [5, 256]}]),
            "13 tokens, more than max_length": lambda: engine.logprobs([{"input_ids": [5] * 13}]),
            "no token of these rows carries loss": lambda: engine.backward([one | {"labels": [-100] * 12}]),
            "holds a set": lambda: engine.logprobs([{"input_ids": {1}}]),
            "a tensor of one number": lambda: engine.backward([one], lambda rows: rows[0]),
            "does not depend on": lambda: engine.backward([one], lambda rows: rows[0].detach().sum()),
            "the loss is nan": lambda: engine.backward([one], lambda rows: rows[0].log().sum()),
            "must be above 0": lambda: engine.logprobs([one], temperature=0),
            r"rows\[0\] has the id -2": lambda: engine.generate([{"input_ids": [-2]}]),
            "at least 1": lambda: engine.generate([one], 0),
            "at most 1": lambda: engine.generate([one], top_p=95),
            "already holds files": lambda: engine.save(llama),
            "is no checkpoint": lambda: engine.load_state(llama),
        }
        for cause, call in refusals.items():
            with pytest.raises(gloam.Error, match=cause):
                call()
        with pytest.raises(ZeroDivisionError):
            engine.backward([one], lambda rows: 1 / 0)
        engine.backward([one])
        engine.step(1.0)
        engine.save(tmp_path / "saved")
    _, gradients = reference.full_gradients(llama, [one])
    updates = {name: -gradient for name, gradient in gradients.items()}
    checks.assert_moved(tiny.read_weights(llama), tiny.read_weights(tmp_path / "saved"), updates, tolerance=2e-3)
    assert files.contents(llama) == before
    with pytest.raises(gloam.Error, match="has been closed"):
        engine.logprobs([one])


def test_an_engine_that_cannot_start_raises_the_commands_message(tmp_path, llama):
    with pytest.raises(gloam.UsageError, match="--lora-rank"):
        gloam.Engine(model=llama, lora_rnak=4)
    with pytest.raises(gloam.Error) as raised:
        gloam.Engine(model=tmp_path, nproc=2)
    assert f"gloam: error: {raised.value}".startswith(product.error("generate --prompt Hi --model", tmp_path))
