"""examples/tool_episodes.py, on a model of random weights."""

import importlib

import pytest
import torch

import files
import gloam

pytestmark = pytest.mark.usefixtures("warm_worker")


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(files.REPO / "examples")
    return importlib.import_module("tool_episodes")


def test_the_right_call_and_the_right_answer_are_rewarded(example):
    def reward(call, last):
        result = {"role": "tool", "content": example.calculator(call)}
        return example.Episode([result], 42, [gloam.Answer([], [], torch.empty(0), last, None, "stop")]).reward

    assert example.calculator("It is 42.") is None
    assert [reward("calc(6*7)", "It is 42."), reward("calc(6 * 7)", "42 or 5"), reward("calc(6*8)", "48")] == [
        1,
        0.5,
        0,
    ]


def test_only_sampled_tokens_are_taught_and_toward_the_better_episode(monkeypatch, example, chat_model):
    """A random model calls no tool, so here every turn counts as a call."""
    monkeypatch.setattr(example, "calculator", lambda text: "42")
    episodes = [example.Episode(list(example.OPENING[:2]), product) for product in (42, 41, 41, 41)]
    with gloam.Engine(model=chat_model, dtype="float32", optimizer="sgd", learning_rate=0.01, threads=1) as engine:
        example.play(engine, episodes)
        rows = [turn.row for episode in episodes for turn in episode.turns]
        before = engine.logprobs(rows)
        example.learn(engine, episodes)
        after = engine.logprobs(rows)

    best = episodes[0]
    turns = [(turn, torch.tensor(3 if each is best else -1.0)) for each in episodes for turn in each.turns]
    assert len(turns) == 8 and len(best.turns[1].prompt_ids) > len(best.turns[0].prompt_ids)
    example.policy_loss(turns, [row.requires_grad_() for row in before]).backward()
    for row, logprobs in zip(rows, before, strict=True):
        assert (logprobs.grad != 0).tolist() == [label != -100 for label in row["labels"][1:]]
    assert example.policy_loss(turns, after) < example.policy_loss(turns, before)


def test_it_runs_to_its_end_and_saves(monkeypatch, capsys, tmp_path, example, chat_model):
    monkeypatch.setattr(example, "STEPS", 1)
    example.main(str(chat_model), str(tmp_path / "saved"))
    assert "step 1: reward" in capsys.readouterr().out
    assert (tmp_path / "saved/adapter_config.json").is_file()
