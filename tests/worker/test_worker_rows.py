"""Files and rows: what is accepted, and how the rest is refused."""

import pytest

from worker_helpers import TOOLS, Model, assistant, call, chat, system, tool, user

GOOD = chat(user("Q"), assistant("A"))


def test_bom_crlf_and_blank_lines(glm):
    answer = glm.tokenize_bytes('\ufeff{"text": "a"}\r\n\r\n  \n{"text": "b\u2028c"}'.encode())
    assert [(row["line"], glm.decode(row["input_ids"])) for row in answer.rows] == [
        (1, "a<|endoftext|>"),
        (4, "b\u2028c<|endoftext|>"),
    ]


def test_text_gets_the_usual_special_tokens_and_one_end_token(llama):
    expected = "⟦<|begin_of_text|>Dusk.<|end_of_text|>⟧"
    assert llama.preview({"text": "Dusk."}, {"text": "Dusk.<|end_of_text|>"}) == [expected, expected]


def test_input_ids_pass_through_and_need_no_tokenizer(tmp_path):
    answer = Model(tmp_path, tmp_path / "data.jsonl").tokenize(
        {"input_ids": [1, 2]}, {"input_ids": "x", "labels": [-7]}
    )
    assert answer.rows == [
        {"line": 1, "number": 1, "input_ids": [1, 2]},
        {"line": 2, "number": 2, "input_ids": "x", "labels": [-7]},
    ]


def test_a_null_is_an_absent_key(glm):
    padded = chat(user("Q", tool_calls=None), assistant("A", weight=None), text=None, tools=None)
    assert glm.preview(padded) == glm.preview(GOOD)


def test_unknown_keys_are_counted(glm):
    named = chat(user("Q", name="Ann"), assistant("", tool_calls=[call({})]), tool("R", name="sunset"), source="x")
    row_keys, message_keys = glm.tokenize(named, {"text": "a", "source": "y", "id": 1}).notes
    assert row_keys.endswith('"source" (2 rows), "id" (1 row)')
    assert message_keys.endswith(': "name" (1 message)')


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        (b'{"text": "a"', "not valid JSON at character 13"),
        (b'{"text": "\xff"}', "not UTF-8"),
        (b'{"text": "a", "text": "b"}', "appears twice"),
        (b'{"input_ids": [NaN]}', "not a finite number"),
        (b'{"input_ids": [1e999]}', "not a finite number"),
        (b'{"text": "\\ud83c"}', "surrogate"),
        pytest.param(b"[" * 100_000, "more than 100 levels", id="nested too deeply"),
    ],
)
def test_a_bad_line(glm, line, complaint):
    error = glm.tokenize_bytes(b"\n" + line).error
    assert error.startswith(f"{glm.dataset}:2: ")
    assert complaint in error


@pytest.mark.parametrize(
    ("row", "complaint"),
    [
        ([GOOD], "one JSON object"),
        ({"dialogue": []}, 'but this has "dialogue"'),
        ({**GOOD, "text": "a"}, 'but this has "messages", "text"'),
        ({**GOOD, "labels": [1]}, '"labels" goes with "input_ids"'),
        ({"text": "a", "tools": TOOLS}, '"tools" goes with "messages"'),
        ({"text": ""}, "not empty"),
        ({"text": 3}, "must be a string"),
        ({"messages": "Hi"}, "must be a list"),
        ({**GOOD, "tools": [{"function": {}}]}, "tools: expected a list"),
        (chat(), "no assistant turn"),
        (chat(system("S"), user("Q")), "no assistant turn"),
    ],
)
def test_a_bad_row(glm, row, complaint):
    error = glm.tokenize(GOOD, row).error
    assert error.startswith(f"{glm.dataset}:2: ")
    assert complaint in error


@pytest.mark.parametrize(
    ("message", "complaint"),
    [
        ("Hi", "must be an object"),
        ({"role": "narrator", "content": "Q"}, '"narrator" is not a role'),
        ({"speaker": "gpt", "value": "A"}, 'no "role"'),
        ({"role": "assistant", "text": "A"}, 'no "content"'),
        (assistant("A", value="B"), '"content" and "value" both stand for "content"'),
        ({"role": "tool_call", "content": "sunset()"}, "the tool calls: not valid JSON"),
        ({"role": "tool_call", "content": ""}, "no call"),
        (assistant(None), 'no "content"'),
        (user([{"type": "image_url", "image_url": {"url": "dusk.png"}}]), '"image_url"'),
        (user([{"type": "text"}]), "must look like"),
        (tool({"time": "18:42"}), "must be a string"),
        (user("Q", tool_calls=[call({})]), "only an assistant"),
        (assistant("A", loss=0.5), "on or off"),
        (assistant("A", loss="false"), "on or off"),
        (assistant("A", mask=True), '"mask" is not supported'),
        (user("Q", loss=True), "only the assistant"),
        (assistant("A", reasoning="R", reasoning_content="S"), "keep one"),
        (assistant("A", reasoning_content=5), "must be a string"),
        (assistant("<think>R</think>A", reasoning_content="R"), "keep one"),
        (assistant("<think>R"), "never closes"),
        (assistant("Lost<think>R</think>A"), "drops some or all of the content"),
        (assistant("", tool_calls=[{"function": {"name": "sunset"}}]), "must look like"),
        (assistant("", tool_calls=[call("{city: Oslo}")]), 'the arguments of "sunset": not valid JSON'),
        (assistant("", tool_calls=[call("[1]")]), "expected a JSON object"),
    ],
)
def test_a_bad_message(glm, message, complaint):
    error = glm.tokenize(chat(user("Q"), message, assistant("A"))).error
    assert error.startswith(f"{glm.dataset}:1: messages[1]: ")
    assert complaint in error


def test_a_missing_dataset(glm):
    error = glm.tokenize_file(glm.dataset).error
    assert error.startswith(f"cannot read the dataset {glm.dataset}: ")


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b"}\n{"text": "\xff\n'),
        ("a.json", b'[{"text": "a"}, {"text": "b"},\n{"text": ]'),
        ("a.csv", b"text\na\nb\nc,d,e\n"),
    ],
)
def test_max_rows_stops_before_a_bad_row(glm, name, data):
    assert glm.tokenize_bytes(data, name, max_rows=3).error
    answer = glm.tokenize_bytes(data, name, max_rows=2)
    assert answer.result
    assert [row["number"] for row in answer.rows] == [1, 2]
