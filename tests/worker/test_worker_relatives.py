"""The chat templates of GLM's relatives, in the copies that TRL ships."""

import importlib.util
from pathlib import Path

import pytest

from test_worker_published import TWO_ROUNDS, agent_trace, learned, reference_ids
from worker_helpers import TOOLS, chat

JSON_CALL = '<tool_call>\n{"name": "sunset", "arguments": {"k": 1}}\n</tool_call><|im_end|>'
XML_CALL = "<tool_call>\n<function=sunset>\n<parameter=k>\n1\n</parameter>\n</function>\n</tool_call><|im_end|>"
ARGUMENT = "<arg_key>k</arg_key>{0}<arg_value>1</arg_value>"
CALLS = {
    "qwen2_5": JSON_CALL,
    "qwen3": JSON_CALL,
    "qwen3_instruct_2507": JSON_CALL,
    "qwen3_coder": XML_CALL,
    "qwen3_5_think": XML_CALL,
    "glm4moe": "<tool_call>sunset\n" + ARGUMENT.format("\n") + "\n</tool_call><|observation|>",
    "glm4_7": "<tool_call>sunset" + ARGUMENT.format("") + "</tool_call><|observation|>",
    "glm5_3": "<tool_call>sunset" + ARGUMENT.format("") + "</tool_call><|observation|>",
}
# What follows each one's generation prompt.
REASONED = {
    "qwen3": "<think>\nR{0}\n</think>\n\nA{0}<|im_end|>",
    "qwen3_thinking_2507": "R{0}\n</think>\n\nA{0}<|im_end|>",
    "qwen3_5_think": "R{0}\n</think>\n\nA{0}<|im_end|>",
    "glm4moe": "\n<think>R{0}</think>\nA{0}<|user|>",
    "glm4_7": "R{0}</think>A{0}<|user|>",
    "glm5_3": "R{0}</think>A{0}<|user|>",
}


@pytest.fixture
def relative(make_model):
    def make(name):
        if (trl := importlib.util.find_spec("trl")) is None:
            pytest.skip("TRL, which has the templates, is not installed")
        template = (Path(trl.origin).parent / "chat_templates" / f"{name}.jinja").read_text(encoding="utf-8")
        tokens = {} if name.startswith("glm") else dict(special=["<|im_start|>"], eos="<|im_end|>")
        return make_model(template, **tokens)

    return make


@pytest.mark.parametrize("name", CALLS)
def test_an_agent_learns_its_calls_and_its_answer(relative, name):
    model, row = relative(name), chat(*agent_trace("", [{"k": 1}]), tools=TOOLS)
    (text,) = model.preview(row)
    assert learned(text) == [CALLS[name], "A<|user|>" if name.startswith("glm") else "A<|im_end|>"]
    theirs = reference_ids(model, row)
    assert model.tokenize(row).rows[0]["input_ids"][: len(theirs)] == theirs


@pytest.mark.parametrize("name", REASONED)
def test_each_round_learns_its_reasoning(relative, name):
    texts = relative(name).preview(TWO_ROUNDS, reasoning="split")
    assert learned("".join(texts)) == [REASONED[name].format(round_) for round_ in (1, 2)]
