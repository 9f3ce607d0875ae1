"""What other trainers' formats say about the loss, or hold for the model to see, is honoured or refused by name."""

import json

import pytest

from worker_helpers import TOOLS, assistant, call, chat, system, tool, user

GOOD = chat(user("Q"), assistant("A"))
CALL = {"name": "sunset", "arguments": {"city": "Oslo"}}
FUNCTION = TOOLS[0]["function"]
PASSAGE = "The sun sets at six."


def trace(**on_call):
    return chat(user("Q"), assistant("", tool_calls=[call(CALL["arguments"])], **on_call), tool("T"), assistant("A"))


def part(kind, **fields):
    return {"type": kind, **fields}


TRACE = trace(reasoning_content="R") | {"tools": TOOLS}
TRACES = {
    "Anthropic": chat(
        user([part("text", text="Q", cache_control={"type": "ephemeral"})]),
        assistant(
            [
                part("thinking", thinking="R", signature="x"),
                part("tool_use", id="c1", name="sunset", input=CALL["arguments"]),
            ]
        ),
        user([part("tool_result", tool_use_id="c1", content=[part("text", text="T")], is_error=False)]),
        assistant([part("text", text="A")]),
        tools=[{"name": "sunset", "description": FUNCTION["description"], "input_schema": {}}],
    ),
    "OpenAI's Responses": {
        "input": [part("message", role="user", content=[part("input_text", text="Q")])],
        "output": [
            part("reasoning", id="r1", summary=[part("summary_text", text="R")]),
            part("function_call", id="f1", call_id="c1", name="sunset", arguments=json.dumps(CALL["arguments"])),
            part("function_call_output", call_id="c1", output="T"),
            part("message", role="assistant", content=[part("output_text", text="A", annotations=[])]),
        ],
        "tools": [{"type": "function", **FUNCTION}],
    },
    "LLaMA-Factory's parts": chat(
        user([part("text", value="Q")], loss_weight=0.0),
        assistant([part("reasoning", value="R"), part("tool_call", value=json.dumps(CALL))], loss_weight=1.0),
        tool([part("text", value="T")]),
        assistant([part("text", value="A")]),
        tools=json.dumps(TOOLS),
    ),
    "a call with reasoning and tags": chat(
        user("Q"),
        {"role": "function_call", "content": f"<think>R</think>\n<tool_call>\n{json.dumps(CALL)}\n</tool_call>"},
        *TRACE["messages"][2:],
        tools=TOOLS,
    ),
    "ms-swift's turn in pieces": chat(
        user("Q"),
        assistant("<think>R</think>", loss_scale=1.0),
        assistant("", tool_calls=[CALL]),
        *TRACE["messages"][2:],
        tools=TOOLS,
    ),
    "Z.ai": chat(
        system("") | {"tools": TOOLS},
        user("Q"),
        assistant(json.dumps(CALL), reasoning_content="R"),
        {"role": "observation", "content": "T"},
        assistant("A"),
    ),
    "slime": chat(*(each | {"step_loss_mask": 1} for each in TRACE["messages"]), metadata={"tools": TOOLS}),
    "Axolotl": trace(reasoning_content=[part("text", text="R")]) | {"tools": [FUNCTION | {"parameters": "{}"}]},
    "cells as Python prints them": {key: repr(value) for key, value in TRACE.items()},
}


def taught(model, row, **options):
    return [stretch.partition("⟧")[0] for stretch in "".join(model.preview(row, **options)).split("⟦")[1:]]


@pytest.mark.parametrize("row", TRACES.values(), ids=TRACES)
def test_an_agent_trace(glm, row):
    assert glm.preview(row) == glm.preview(TRACE)


def test_results_and_text_in_one_message_keep_their_order(glm):
    results = [part("tool_result", tool_use_id=name, content=name) for name in ("T1", "T2")]
    asked = trace()["messages"][:2]
    assert glm.preview(
        chat(*asked, user([*results, part("text", text="And?")]), assistant("A"), system=[part("text", text="S")])
    ) == glm.preview(chat(system("S"), *asked, tool("T1"), tool("T2"), user("And?"), assistant("A")))


@pytest.mark.parametrize("switch", [{"step_loss_mask": 0}, {"loss_weight": 0.0}, {"loss_scale": 0}])
def test_switches_of_messages(glm, switch):
    assert taught(glm, trace(**switch)) == ["A<|user|>"]


@pytest.mark.parametrize("switch", [{"label": False}, {"kto_tag": "False"}, {"weight": 0}, {"Train": "false"}])
@pytest.mark.parametrize("row", [GOOD, {"text": "A"}, {"prompt": "Q", "completion": "A"}, {"input_ids": [1, 2]}])
def test_switches_of_rows(glm, row, switch):
    answer = glm.tokenize(row | switch, row | {"label": True, "weight": 1.0}, row)
    off, on, plain = ([each["input_ids"], each.get("labels")] for each in answer.rows)
    assert on == plain and off == [plain[0], [-100] * len(plain[0])]
    assert f'"{next(iter(switch)).lower()}" (1 row)' in answer.notes[0]


OFF, ON = part("text", text="Six.\n", train=False), part("text", text="Seven.")
DETAIL = [{"begin_offset": 0, "end_offset": 3, "train": False}, {"begin_offset": 5, "end_offset": 10, "train": True}]


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (assistant([OFF, ON]), ["Seven.<|user|>"]),
        (assistant(["\n ", OFF, ON | {"weight": 1}], train=False), ["Seven.<|user|>"]),
        (assistant([ON | {"text": "Seven\n"}, OFF]), ["Seven\n", "<|user|>"]),
        (assistant([OFF]), []),
        (assistant("A", reasoning_content=[OFF, ON]), ["Seven.</think>A<|user|>"]),
        (assistant(["<think>", OFF, "R</think>", OFF, ON]), ["R</think>", "Seven.<|user|>"]),
        (assistant("Six.\nSeven.", train_detail=DETAIL), ["Seven.<|user|>"]),
    ],
)
def test_switches_of_parts(glm, answer, expected):
    assert taught(glm, chat(user("Q"), answer)) == expected


@pytest.mark.parametrize("key", ["assistant_masks", "completion_mask", "loss_mask", "Loss Weights"])
def test_masks_of_token_rows(glm, key):
    row = {"input_ids": [1, 2, 3, 4, 0], "labels": [1, 2, -100, 5, 0], "attention_mask": [1, 1, 1, 1, 0]}
    (found,) = glm.tokenize(row | {key: "[0, 1, 1, 1, 1]", "position_ids": [0, 1, 2, 3, 0]}).rows
    assert (found["input_ids"], found["labels"]) == ([1, 2, 3, 4], [-100, 2, -100, 5])


@pytest.mark.parametrize("key", ["context", "Passage", "article"])
def test_a_passage_follows_the_question(glm, key):
    rows = [{"instruction": "Q", key: passage, "response": "A", "category": "closed_qa"} for passage in (PASSAGE, "")]
    assert glm.preview(*rows) == glm.preview(chat(user(f"Q\n{PASSAGE}"), assistant("A")), GOOD)


def test_an_unknown_passage_is_placed_or_left_out_by_the_remedy_that_its_error_names(glm):
    row = {"question": "Q", "Auszug": PASSAGE, "answer": "A"}
    assert "--columns auszug=context" in glm.tokenize(row).error
    assert PASSAGE in glm.preview(row, columns={"auszug": "context"})[0]
    assert glm.preview(row, columns={"auszug": ""}) == glm.preview(GOOD)
    assert glm.preview(chat(user("Q", auszug=PASSAGE), assistant("A")), columns={"auszug": ""}) == glm.preview(GOOD)


def test_metadata_and_the_sources_of_a_conversation_are_passed_over(glm):
    beside = {"id": 7, "source": PASSAGE, "context_id": "c", "label": "34", "reviewed": "yes", "rejected_response": "B"}
    assert glm.preview(GOOD | beside | {"prompt": "Q", "chosen": GOOD["messages"]}) == glm.preview(GOOD)


@pytest.mark.parametrize(
    "beside",
    [
        {"parallel_tool_calls": False, "tool_choice": "auto"},
        {"num_messages": 2, "has_reasoning": False, "system_fingerprint": "fp_1", "reasoning_tokens": 7},
        {"language_code": "en", "created_at": "Mon Jan 1 10:00:00 2024"},
        {"metadata": {"split": "train", "train_index": 7, "tools": []}},
    ],
)
def test_counts_and_settings_are_metadata(glm, beside):
    assert glm.preview(GOOD | beside) == glm.preview(GOOD)


def test_metadata_beside_tokens_is_passed_over(glm):
    assert glm.tokenize({"input_ids": [1, 2], "token_type_ids": [0, 0], "length": 2, "id": 7, "tags": ["x"]}).result


def test_a_list_of_passages_follows_the_question(glm):
    row = {"question": "Q", "context": [PASSAGE, "Dusk."], "answer": "A"}
    assert glm.preview(row) == glm.preview(chat(user(f"Q\n{PASSAGE}\nDusk."), assistant("A")))


def test_a_key_of_a_message_that_the_template_prints(make_model):
    model = make_model(
        "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{{ m.context }}{% endfor %}"
        "{{ '<|assistant|>' if add_generation_prompt }}"
    )
    assert PASSAGE in model.preview(chat(user("Q", context=PASSAGE), assistant("A")))[0]


@pytest.mark.parametrize("spell", [json.dumps, repr, lambda messages: json.dumps(messages, indent=1), list])
@pytest.mark.parametrize(("question", "answer"), [("prompt", "completion"), ("Input", "response")])
def test_messages_in_a_cell_are_messages(glm, spell, question, answer):
    asking, answering = spell([user("It's?")]), spell([assistant("A")])
    rows = [{question: a, answer: b} for a, b in [(asking, answering), (asking, "A"), ("It's?", answering)]]
    assert glm.preview(*rows) == glm.preview(chat(user("It's?"), assistant("A"))) * 3


@pytest.mark.parametrize("answer", ['{"from": "user", "to": "x"}', json.dumps({"model": "m"} | GOOD), "[1, 2]"])
def test_other_json_in_an_answer_is_text(glm, answer):
    assert taught(glm, {"instruction": "Q", "output": answer}) == [f"{answer}<|user|>"]


@pytest.mark.parametrize(
    ("row", "named"),
    [
        (GOOD | {"label": 0}, '"label"'),
        (GOOD | {"sample_weight": 0.5}, '"sample_weight"'),
        (GOOD | {"loss_mask": [0, 1]}, '"loss_mask"'),
        (GOOD | {"train_on_turns": [1]}, '"train_on_turns"'),
        (GOOD | {"context": "Six"}, '"context"'),
        (GOOD | {"documents": [{"text": "Six"}]}, '"documents"'),
        (GOOD | {"thinking": "R"}, '"thinking"'),
        (GOOD | {"chosen": assistant("B")}, '"chosen"'),
        (GOOD | {"备注": "太阳在六点钟落下去了"}, '"备注"'),
        (chat(system("") | {"tools": TOOLS}, *GOOD["messages"], tools=[{"name": "other"}]), '"tools"'),
        ({"question": "Q", "choices": ["x", "y"], "answer": "A"}, '"choices"'),
        ({"question": "Where?", "text": "In Oslo.", "answer": "Oslo"}, '"text"'),
        ({"question": "Q", "Complex_CoT": "R", "response": "A"}, '"Complex_CoT"'),
        ({"input": "Q", "reasoning": "off", "output": "A"}, '"reasoning"'),
        ({"text": "Q", "response": "A"}, '"response"'),
        ({"text": repr(GOOD["messages"])}, "--columns text=messages"),
        ({"prompt": repr([user("Q"), user("Q")]).replace("}, {", "}\n {"), "completion": "A"}, "prompt: "),
        ({"prompt": "Q", "response": json.dumps(GOOD["messages"])}, "--columns response=messages"),
        ({"input_ids": [1, 2], "loss_mask": [1]}, '"loss_mask"'),
        ({"input_ids": [1, 2], "loss_weights": [1, 0.5]}, '"loss_weights"'),
        ({"input_ids": [1, 2], "action_mask": [0, 1]}, '"action_mask"'),
        ({"input_ids": [1, 2], "attention_mask": [1, 2]}, '"attention_mask"'),
        ({"input_ids": [1, 2, 3], "position_ids": [0, 1, 0]}, '"position_ids"'),
        ({"input_ids": [1, 2, 3], "seq_lengths": [2, 1]}, '"seq_lengths"'),
        ({"input_ids": [1, 2], "label": [-100, 2]}, '"label"'),
        ({"input_ids": [1, 2], "target_ids": "[-100, 2]"}, '"target_ids"'),
        ({"input_ids": [1, 2], "completion_ids": [3]}, '"completion_ids"'),
        ({"input_ids": [1, 2], "token_type_ids": [0, 1]}, '"token_type_ids"'),
        ({"input_ids": [1, 2], "prompt_len": 1}, '"prompt_len"'),
        (GOOD | {"label": [True, False]}, '"label"'),
        (GOOD | {"metadata": {"loss_mask": [0, 1]}}, '"metadata"'),
        (GOOD | {"extra_info": {"tools": TOOLS}}, '"extra_info"'),
        (GOOD | {"system_message": "Be brief."}, '"system_message"'),
        (GOOD | {"tool_definitions": [{"name": "sunset"}]}, '"tool_definitions"'),
        (GOOD | {"enable_thinking": False}, '"chat_template_kwargs"'),
        ({"question": "Q", "A": "Oslo", "B": "Rome", "answer": "B"}, '"A"'),
        ({"question": "Q", "option_a": "Oslo", "answer": "A"}, '"option_a"'),
        ({"question": "Q", "choice1": "Oslo", "answer": "1"}, '"choice1"'),
        (chat(user("Q"), assistant("A", label=False)), '"label"'),
        (chat(user("Q"), assistant([ON | {"label": False}])), '"label"'),
        (chat(user("Q"), assistant("A", metadata={"loss": False})), '"metadata"'),
        (chat(user("Q"), assistant("A", additional_kwargs={"reasoning_content": "R"})), '"additional_kwargs"'),
        (chat(user("Q"), assistant("A", thinking_blocks=[{"thinking": "R"}])), '"thinking_blocks"'),
        (chat(user("Q"), assistant("R", channel="analysis"), assistant("A", channel="final")), '"channel"'),
        (chat(*trace()["messages"][:2], tool([{"url": "u", "content": "T"}])), "what the tool returned"),
        (chat(*trace()["messages"][:2], tool([{"value": "6", "unit": "h"}])), "what the tool returned"),
        (chat(user("Q", image="dusk.png"), assistant("A")), '"image"'),
        (chat(user("Q", attachment=PASSAGE), assistant("A")), '"attachment"'),
        (chat(user([part("text", text="Q", train=True)]), assistant("A")), '"train"'),
        (chat(user("Q"), assistant("A", loss_scale=2.0)), '"loss_scale"'),
        (chat(user("Q"), assistant("A", thought="R")), '"thought"'),
        (chat(user("Q"), assistant("{}", metadata="sunset")), '"metadata"'),
        (chat(user("Q"), assistant("A", train_detail=DETAIL[::-1])), '"train_detail"'),
        (chat(user("Q"), assistant([ON | {"masked": True}])), '"masked"'),
        (chat(user("Q"), assistant([part("redacted_thinking", data="x"), ON])), '"redacted_thinking"'),
        (chat(user("Q"), assistant([ON, part("tool_call", value=CALL, weight=0)])), '"weight"'),
        (chat(user("Q"), assistant("", tool_calls=[CALL | {"train": False}])), '"train"'),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(glm, row, named):
    assert named in glm.tokenize(row).error
