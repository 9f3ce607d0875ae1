"""Every layout and spelling of a row gives the tokens of the clean one."""

import json

import pytest

from worker_helpers import TOOLS, assistant, call, chat, system, tool, user

CLEAN = chat(system("S"), user("Q1"), assistant("A1"), user("Q2\nMore"), assistant("A2"))
SHAREGPT = [("human", "Q1"), ("gpt", "A1"), ("human", "Q2\nMore"), ("gpt", "A2")]
LAYOUTS = {
    "sharegpt": {"system": "S", "conversations": [{"from": role, "value": text} for role, text in SHAREGPT]},
    "rounds": {
        "system": "S",
        "conversation": [{"human": "Q1", "assistant": "A1"}, {"human": "Q2\nMore", "assistant": "A2"}],
    },
    "alpaca": {"system": "S", "history": [["Q1", "A1"]], "instruction": "Q2", "input": "More", "output": "A2"},
    "query": {"system_prompt": "S", "history": '[["Q1", "A1"]]', "query": "Q2\nMore", "input": "", "response": "A2"},
    "as a string": {"messages": json.dumps(CLEAN["messages"]), "tools": "", "images": []},
    "letter case": {"Messages": [{"ROLE": m["role"].title(), " Content": m["content"]} for m in CLEAN["messages"]]},
    "developer": chat({"role": "developer", "content": "S"}, *CLEAN["messages"][1:], system="S"),
}

OSLO, LIMA = {"name": "sunset", "arguments": {"city": "Oslo"}}, {"name": "sunset", "arguments": {}}
CALLS = [call(OSLO["arguments"]), call({})]
RESULTS = [tool("T1"), tool("T2"), assistant("A")]
TRACE = chat(user("Q"), assistant("Wait.", reasoning_content="R", tool_calls=CALLS), *RESULTS, tools=TOOLS)
TRACES = {
    "ms-swift": chat(
        user("Q"),
        assistant("<think>R</think>Wait."),
        *({"role": "tool_call", "content": json.dumps(each)} for each in (OSLO, LIMA)),
        *({"role": "tool_response", "content": text} for text in ("T1", "T2")),
        assistant("A"),
        tools=json.dumps(TOOLS),
    ),
    "LLaMA-Factory": {
        "conversations": [
            {"from": "human", "value": "Q"},
            {"from": "gpt", "value": "Wait.", "thinking": "R"},
            {"from": "function_call", "value": json.dumps([OSLO, LIMA])},
            *({"from": "observation", "value": text} for text in ("T1", "T2")),
            {"from": "gpt", "value": "A"},
        ],
        "tools": [json.dumps(each) for each in TOOLS],
    },
    "a server's log": chat(
        user("Q", tool_calls=None),
        assistant("Wait.", reasoning="R", toolCalls=[call('{"city":"Oslo"}'), call("")]),
        *RESULTS,
        tools=TOOLS,
    ),
}


def tokens(model, row, **options):
    answer = model.tokenize(row, **options)
    assert answer.result
    return [(each["input_ids"], each["labels"]) for each in answer.rows], answer.notes


@pytest.mark.parametrize("row", LAYOUTS.values(), ids=LAYOUTS)
def test_a_layout(glm, row):
    assert tokens(glm, row) == tokens(glm, CLEAN)


@pytest.mark.parametrize("row", TRACES.values(), ids=TRACES)
def test_an_agent_trace(glm, row):
    assert tokens(glm, row) == tokens(glm, TRACE)


@pytest.mark.parametrize("name", ["GLM-4.7-Flash", "GLM-5", "GLM-5.1", "GLM-5.2", "GLM-5.3-Flash"])
def test_agent_traces_under_a_published_template(published, name):
    model = published(name)
    assert [tokens(model, row) for row in TRACES.values()] == [tokens(model, TRACE)] * len(TRACES)


@pytest.mark.parametrize(
    "turn", [{"role": "tool_call", "content": OSLO}, assistant(None, function_call=OSLO)], ids=["role", "key"]
)
def test_a_call_without_text_is_a_turn(glm, turn):
    clean = chat(user("Q"), assistant("", tool_calls=CALLS[:1]), tool("T"))
    assert tokens(glm, chat(user("Q"), turn, {"role": "function", "content": "T"})) == tokens(glm, clean)


def test_an_error_counts_messages_as_the_row_does(glm):
    row = chat(*TRACES["ms-swift"]["messages"], assistant("Lost<think>R</think>A"))
    assert ": messages[7]: " in glm.tokenize(row).error


def test_a_plain_completion_has_no_template_and_says_so(llama):
    row = {"prompt": "Dusk is\n", "completion": "twilight."}
    assert llama.preview(row) == ["<|begin_of_text|>Dusk is\n⟦twilight.<|end_of_text|>⟧"]
    assert "--columns completion=response" in llama.tokenize(row).notes[0]
    assert llama.preview(row, columns={"completion": "response"}) == llama.preview(
        chat(user("Dusk is\n"), assistant("twilight."))
    )


def test_only_the_completion_of_a_conversation_carries_loss(glm):
    *prompt, completion = CLEAN["messages"]
    assert glm.preview({"prompt": prompt, "completion": [completion]}) == glm.preview(CLEAN, loss_on="last-turn")


def test_columns_are_renamed_and_left_out(glm):
    row = {"Frage": "Q", "Antwort": "A", "output": "unwanted", "images": ["dusk.png"]}
    columns = {"frage": "instruction", "Antwort": "output", "output": "", "images": ""}
    assert tokens(glm, row, columns=columns) == tokens(glm, chat(user("Q"), assistant("A")))
    assert "instruction" in glm.tokenize(row, columns={"Frage": "instrution"}).error


def test_keys_beside_the_layout_are_reported(glm):
    rows = [{"instruction": "Q", "output": "A", "text": "Q A"}, {**CLEAN, "prompt": "Q1"}]
    [note] = glm.tokenize(*rows).notes
    assert note == 'passed over keys that hold metadata or repeat the sample: "text" (1 row), "prompt" (1 row)'


@pytest.mark.parametrize(
    ("row", "complaint"),
    [
        ({"instruction": "Q"}, 'but this has "instruction"'),
        ({"instruction": "Q", "output": "A", "response": "B"}, "--columns response="),
        ({"instruction": "Q", "output": 4}, '"output" must be a string'),
        ({"instruction": "Q", "output": "A", "history": [["Q"]]}, "pairs"),
        ({"prompt": "Q", "completion": "A", "system": "S"}, '"system" goes with'),
        ({**CLEAN, "images": ["dusk.png"]}, "text only"),
        ({**CLEAN, "system": "Other"}, "different system messages"),
        ({**CLEAN, "MESSAGES": []}, "keep one"),
    ],
)
def test_an_unclear_row_is_refused(glm, row, complaint):
    assert complaint in glm.tokenize(row).error


def test_bad_rows_may_be_skipped_aloud(glm):
    answer = glm.tokenize_bytes(b'{"text": "a"}\n{"text": 1}\n{"text"\n{"text": "b"}\n', bad_rows="skip")
    assert [row["line"] for row in answer.rows] == [1, 4]
    assert answer.notes == ['skipped 2 bad rows, the first at line 2: "text" must be a string, and is 1']


def test_a_missing_template_is_not_a_bad_row(make_model):
    assert "--chat-template" in make_model(None).tokenize(CLEAN, bad_rows="skip").error


@pytest.mark.parametrize(
    ("row", "named"),
    [
        ({"text": "at\xa0dusk"}, "no-break spaces"),
        ({"prompt": "cafe\u0301", "completion": "A"}, "decomposed letters"),
        (chat(user("Q"), assistant("", tool_calls=[call({"k": ["\0"]})])), "control characters"),
        ({"instruction": "Q", "output": " A"}, "spaces around a message"),
        ({**CLEAN, "tools": [{"description": "", "name": "sunset"}]}, "do not start with their name"),
        ({**CLEAN, "tools": [{"name": "sunset", "colour": "red"}]}, "keys of their own"),
        ({"instruction": None, "input": "Q", "output": "A"}, "the whole question"),
    ],
)
def test_what_may_be_a_slip_is_counted(glm, row, named):
    assert named in glm.tokenize(row).notes[-1]


@pytest.mark.parametrize("row", LAYOUTS.values(), ids=LAYOUTS)
def test_the_system_option_is_for_conversations_without_their_own(glm, row):
    assert glm.preview(row, system="Other") == glm.preview(CLEAN)
    if row.keys().isdisjoint(("messages", "Messages")):
        bare = {key: value for key, value in row.items() if not key.startswith("system")}
        assert glm.preview(bare, system="S") == glm.preview(CLEAN)


def test_the_system_option_cannot_act_on_text_or_tokens(glm):
    rows = [{"text": "Dusk."}, {"prompt": "Q", "completion": "A"}, {"input_ids": [1, 2]}, CLEAN]
    answer, without = glm.tokenize(*rows, system="S"), glm.tokenize(*rows)
    assert answer.rows == without.rows
    note = "--system has no effect on 3 rows of plain text or tokens; it needs a conversation"
    assert answer.notes == [*without.notes, note]
