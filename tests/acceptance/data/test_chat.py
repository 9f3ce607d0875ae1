"""Conversations become the tokens that transformers makes of them, with loss on the assistant's turns alone."""

import json

import pytest

import product
import tiny
from chats import ROLES, TEXTS, THINK, chat_model, say

pytestmark = pytest.mark.usefixtures("warm_worker")

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "weather",
            "description": "天气 <now> & 'later'",
            "parameters": {
                "type": "object",
                "properties": {"zone": {"type": "string"}, "days": {"type": "integer", "minimum": 1}},
            },
        },
    }
]
CALLS = [
    {"type": "function", "function": {"name": "weather", "arguments": arguments}}
    for arguments in ({"zone": "北京 🌧", "days": 3}, {"zone": "Köln", "area": {"r": 2.0, "at": [0.1, None], "é": True}})
]


ASKING = [say("user", TEXTS[1]), say("assistant", "", reasoning_content=TEXTS[0], tool_calls=CALLS)]
ROWS = [
    *({"messages": [say("user", text), say("assistant", text)]} for text in TEXTS),
    {
        "messages": [
            say("system", TEXTS[3]),
            say("user", "Hi"),
            say("assistant", TEXTS[2], reasoning_content="Early."),
            say("user", "And?"),
            say("assistant", f"<think>Late.</think>\n{TEXTS[1]}"),
        ]
    },
    {"tools": TOOLS, "messages": ASKING},
    {"tools": TOOLS, "messages": [*ASKING, say("tool", '{"°C": -3}'), say("tool", TEXTS[3]), say("assistant", "Cold")]},
]


@pytest.mark.parametrize("template", ["tiny-glm", "GLM-5", "GLM-5.2", "GLM-5.3-Flash"])
def test_preview_has_transformers_tokens_and_labels_only_the_assistant(tmp_path, template):
    model, tokenizer = chat_model(tmp_path / "model", template)
    dataset = tiny.write_dataset(ROWS, tmp_path / "chat.jsonl")
    options = "--json --earlier-reasoning template"
    lines = product.run("preview", options, "--model", model, "--dataset", dataset).rstrip().split("\n")
    for row, found in zip(ROWS, map(json.loads, lines), strict=True):
        ids = tokenizer.apply_chat_template(row["messages"], tools=row.get("tools"), return_dict=False)
        ids += tokenizer.encode("<|observation|>" if "tool_calls" in row["messages"][-1] else "<|user|>")
        assert found["input_ids"] == ids, tokenizer.decode(ids)
        role = None
        for at, (token, label) in enumerate(zip(tokenizer.convert_ids_to_tokens(ids), found["labels"], strict=True)):
            allowed = [-100] if role != "<|assistant|>" else [ids[at], -100] if token in THINK else [ids[at]]
            assert label in allowed, f"the label of the last token in: {tokenizer.decode(ids[: at + 1])}"
            role = token if token in ROLES else role
