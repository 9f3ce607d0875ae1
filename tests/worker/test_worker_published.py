"""The chat templates that GLM's and DeepSeek's checkpoints ship."""

import json
import re

import pytest
import transformers
from transformers.utils.chat_template_utils import render_jinja_template

from worker_helpers import TOOLS, assistant, call, chat, system, tool, user

GLM = ["GLM-4.7-Flash", "GLM-5", "GLM-5.1", "GLM-5.2", "GLM-5.3-Flash"]
DEEPSEEK = ["DeepSeek-V3", "DeepSeek-R1", "DeepSeek-V3.1", "DeepSeek-V3.2-Exp"]
END = "<｜end▁of▁sentence｜>"

ARGUMENTS = [{"city": "北京 🌧", "days": 3}, {"area": {"at": [0.1, None], "é": True}}]
TWO_ROUNDS = chat(
    system("S"),
    user("Q1"),
    assistant("A1", reasoning_content="R1"),
    user("Q2"),
    assistant("<think>R2</think>A2"),
)


def agent_trace(content, arguments):
    calling = assistant(content, tool_calls=[call(each) for each in arguments])
    return [system("S"), user("Q"), calling, tool("T1"), tool("T2"), assistant("A")]


def learned(text):
    return re.findall("⟦(.*?)⟧", text, flags=re.DOTALL)


def reference_ids(model, row):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model.folder)
    return tokenizer.apply_chat_template(row["messages"], tools=row.get("tools"), return_dict=False)


@pytest.mark.parametrize("name", GLM)
def test_glm_tokens_are_those_of_transformers(published, name):
    model = published(name)
    trace = agent_trace("", ARGUMENTS)
    cases = [(TWO_ROUNDS, "<|user|>"), (chat(*trace, tools=TOOLS), "<|user|>"), (chat(*trace[:3]), "<|observation|>")]
    for row, closing in cases:
        ids = model.tokenize(row).rows[0]["input_ids"]
        assert ids[:-1] == reference_ids(model, row)
        assert model.decode(ids[-1:]) == closing


@pytest.mark.parametrize("name", GLM)
def test_glm_reasoning(published, name):
    model = published(name)
    kept = ["R1</think>A1<|user|>", "R2</think>A2<|user|>"]
    by_default = kept if name == "GLM-5.3-Flash" else ["A1<|user|>", kept[1]]
    assert learned(*model.preview(TWO_ROUNDS)) == by_default
    for policy in ("keep", "split"):
        assert learned("".join(model.preview(TWO_ROUNDS, reasoning=policy))) == kept


@pytest.mark.parametrize("name", GLM)
def test_glm_agent_trace(published, name):
    (text,) = published(name).preview(chat(*agent_trace(None, ['{"k": 1}', {}]), tools=TOOLS))
    calls = "<tool_call>sunset<arg_key>k</arg_key><arg_value>1</arg_value></tool_call><tool_call>sunset</tool_call>"
    assert learned(text) == [f"{calls}<|observation|>", "A<|user|>"]
    assert "None" not in text


def test_glm_may_reorder_tool_results(published):
    calls = [call({}) | {"id": "a"}, call({}) | {"id": "b"}]
    results = [tool("B", tool_call_id="b"), tool("A", tool_call_id="a")]
    (text,) = published("GLM-5.3-Flash").preview(
        chat(user("Q"), assistant("", tool_calls=calls), *results, assistant("Z"))
    )
    assert text.endswith("<tool_response>B</tool_response><|assistant|><think></think>⟦Z<|user|>⟧")


@pytest.mark.parametrize("name", DEEPSEEK)
def test_deepseek_rounds(published, name):
    model = published(name)
    row = chat(user("Q1"), assistant("A1"), system("S"), user("Q2"), assistant("A2"))
    assert model.tokenize(row).rows[0]["input_ids"] == reference_ids(model, row)
    assert learned(*model.preview(row)) == [f"A1{END}", f"A2{END}"]


@pytest.mark.parametrize("name", DEEPSEEK)
def test_deepseek_agent_trace(published, name):
    model = published(name)
    row = chat(*agent_trace("", ARGUMENTS))
    as_deepseek_wants = chat(*agent_trace(None, [json.dumps(each, ensure_ascii=False) for each in ARGUMENTS]))
    # Not by apply_chat_template, which drops the null content that these templates look for.
    tokenizer = transformers.AutoTokenizer.from_pretrained(model.folder)
    [text], _ = render_jinja_template(
        [as_deepseek_wants["messages"]], chat_template=tokenizer.chat_template, **tokenizer.special_tokens_map
    )
    assert model.tokenize(row).rows[0]["input_ids"] == tokenizer.encode(text, add_special_tokens=False)
    calls, answer = learned(*model.preview(row))
    assert calls.startswith("<｜tool▁calls▁begin｜>")
    assert calls.endswith(f"<｜tool▁calls▁end｜>{END}")
    assert answer == f"A{END}"


@pytest.mark.parametrize("name", DEEPSEEK)
def test_deepseek_turn_with_one_call_is_taught_and_a_missing_end_token_is_reported(published, name):
    model, row = published(name), chat(*agent_trace("", [{}]))
    calls, _ = learned(*model.preview(row))
    assert calls.endswith(("<｜tool▁call▁end｜>", END))
    assert any("no end token" in note for note in model.tokenize(row).notes) == (END not in calls)


@pytest.mark.parametrize(("name", "ending"), [("GLM-5", "<|assistant|></think>"), ("DeepSeek-V3.1", "｜></think>")])
def test_thinking_off(published, name, ending):
    model = published(name)
    assert model.decode(model.prompt("Q", thinking=False).result["ids"]).endswith(ending)
    assert model.decode(model.prompt("Q", thinking=True).result["ids"]).endswith("<think>")
