"""From an answer's tokens back to a message: its reasoning, and its tool calls as the template writes them."""

import pytest

from worker_helpers import TOOLS, ask, assistant, call, chat, user

CALLS = [call({"city": 'São "Paulo"\nSP', "zip": "0123", "days": 2, "at": [{"hour": None}]}), call({})]


def read_back(model, turn, reference=None):
    """What the worker makes of the tokens that training would teach for this turn."""
    [sample] = model.tokenize(chat(user("Q"), turn)).rows
    first = next(at for at, label in enumerate(sample["labels"]) if label != -100)
    taught = [label for label in sample["labels"] if label != -100]
    return answer(model, taught[:-1], sample["input_ids"][:first][-8:], reference or turn)


def answer(model, ids, after=(), reference=None):
    fields = dict(ids=ids, after=after, tools=TOOLS, reference=reference)
    return ask(op="answer", model=str(model.folder), options={}, **fields)


def assert_calls_come_back(model):
    found = read_back(model, assistant("", tool_calls=CALLS)).result
    assert (found["message"]["tool_calls"], found["message"]["content"]) == (CALLS, "")
    assert found["matching_calls"] == 2


@pytest.mark.parametrize("name", ["glm", "qwen"])
def test_calls_come_back_as_they_were(request, name):
    assert_calls_come_back(request.getfixturevalue(name))


@pytest.mark.parametrize(
    "name", ["GLM-4.7-Flash", "GLM-5", "GLM-5.1", "GLM-5.2", "GLM-5.3-Flash", "DeepSeek-V3.1", "DeepSeek-V3.2-Exp"]
)
def test_calls_come_back_from_the_published_templates(published, name):
    assert_calls_come_back(published(name))


@pytest.mark.parametrize("name", ["glm", "qwen"])
def test_reasoning_and_text_are_kept_apart_from_the_calls(request, name):
    turn = assistant("Let me see.", reasoning_content="The table knows.", tool_calls=CALLS[:1])
    assert read_back(request.getfixturevalue(name), turn).result["message"] == turn


def test_each_expected_call_matches_once_and_in_any_order(glm):
    made = assistant("", tool_calls=[CALLS[1], CALLS[1], CALLS[0], call({"days": 3})])
    assert read_back(glm, made, assistant("", tool_calls=CALLS)).result["matching_calls"] == 2


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("glm", "<tool_call>sunset<arg_key>city</arg_key><arg_value>Oslo"),
        ("qwen", '<tool_call>{"name": "sunset", "arguments": {"city": }}</tool_call>'),
        ("qwen", '<tool_call>{"name": "sunset", "arguments": [1]}</tool_call>'),
    ],
)
def test_a_call_that_is_not_well_formed_stays_text(request, name, text):
    model = request.getfixturevalue(name)
    ids = model.prompt(text, chat=False).result["ids"]
    assert answer(model, ids).result["message"] == assistant(text)


def test_a_template_that_writes_no_calls_is_named(chatml):
    found = answer(chatml, chatml.prompt("Dusk.", chat=False).result["ids"], reference=assistant("", tool_calls=CALLS))
    assert "cannot read tool calls" in found.notes[0]
    assert "matching_calls" not in found.result
