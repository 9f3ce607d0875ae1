"""Prompts for `grpo` and `distill`, and the facts that their rewards get."""

import datetime

import pytest

from worker_helpers import TOOLS, Model, ask, assistant, call, chat, system, user

ASKED = [system("S"), user("Q1"), assistant("A1"), user("Q2")]


def only_row(model, row, **options):
    answer = model.tokenize(row, objective="grpo", **options)
    assert answer.result
    (sample,) = answer.rows
    assert sample["labels"] == [-100] * len(sample["input_ids"])
    return sample


@pytest.mark.parametrize(
    ("row", "facts"),
    [
        ({"prompt": ASKED, "solution": "42"}, {"context": ASKED, "columns": {"solution": "42"}}),
        ({"prompt": ASKED, "question": "Q2"}, {"context": ASKED, "columns": {"question": "Q2"}}),
        ({"prompt": "2 + 2 =", "Result": 4}, {"context": "2 + 2 =", "columns": {"Result": 4}}),
        ({"prompt": "Q", "answer": "4"}, {"context": "Q", "columns": {"answer": "4"}}),
        ({"prompt": "Q", "system": "S"}, {"context": [system("S"), user("Q")], "columns": {}}),
        ({"question": "Q", "answer": "#### 4"}, {"context": [user("Q")], "columns": {"answer": "#### 4"}}),
        ({"question": "Q", "label": False}, {"context": [user("Q")], "columns": {"label": False}}),
        (chat(*ASKED, label=True, note=None), {"context": ASKED, "columns": {"label": True, "note": None}}),
        (chat(*ASKED, tools=TOOLS), {"context": ASKED, "tools": TOOLS, "columns": {}}),
        (chat(*ASKED, assistant("A2")), {"context": ASKED, "reference": "A2", "columns": {}}),
        (chat(*ASKED, assistant("<think>R</think>\nA2")), {"context": ASKED, "reference": "A2", "columns": {}}),
        (
            chat(*ASKED, assistant("", tool_calls=[call({})])),
            {"context": ASKED, "reference": assistant("", tool_calls=[call({})]), "columns": {}},
        ),
    ],
)
def test_a_prompt_has_the_tokens_of_generate_and_its_facts(glm, row, facts):
    sample = only_row(glm, row)
    assert sample["facts"] == facts
    assert sample["input_ids"] == ask(op="prompts", model=str(glm.folder), dataset=[row]).rows[0]["ids"]


def test_tokens_need_no_tokenizer(tmp_path):
    columns = {"modulus": 3, "weights": [2.5], "prompt_len": 1}
    sample = only_row(Model(tmp_path, tmp_path / "data.jsonl"), {"input_ids": [5, 6, 7], **columns})
    assert (sample["input_ids"], sample["facts"]) == ([5, 6, 7], {"context": None, "columns": columns})


def test_columns_may_hold_anything_and_draw_no_note(glm):
    columns = {
        "answer": [{"name": "sunset"}],
        "response": "<think>",
        "solution": "It is four, I think.",
        "weight": "9 kg",
    }
    answer = glm.tokenize({"question": "Q", **columns}, {"prompt": "Q", "solution": "4"}, objective="grpo")
    assert answer.rows[0]["facts"]["columns"] == columns
    assert len(answer.notes) == 1 and '"prompt" as plain text' in answer.notes[0]


def test_a_renamed_column_has_both_names(glm):
    row = {"problem": "Q", "result": "4", "secret": "x"}
    sample = only_row(glm, row, columns={"problem": "question", "result": "answer", "secret": ""})
    assert sample["facts"]["columns"] == {"result": "4", "answer": "4"}


def test_a_string_beside_an_answer_is_plain_text_by_the_remedy_of_its_note(glm):
    row = {"prompt": "2 + 2 =", "answer": "4"}
    assert "completion" in glm.tokenize(row, objective="grpo").notes[0]
    sample = only_row(glm, row, columns={"answer": "completion"})
    assert glm.decode(sample["input_ids"]) == "2 + 2 =" and sample["facts"]["columns"]["answer"] == "4"


def test_what_is_cut_off_or_not_used_is_counted(glm):
    rows = [chat(*ASKED, assistant("A2")), chat(*ASKED), {"input_ids": [1, 2], "labels": [-100, 2]}]
    cut, labelled = glm.tokenize(*rows, objective="grpo").notes
    assert "off 1 conversation" in cut and "in 1 row" in labelled


def test_the_manner_has_the_variables_and_leaves_reasoning_to_the_model(glm):
    answer = glm.tokenize(chat(*ASKED), objective="grpo", template_args={"enable_thinking": False})
    assert answer.result["manner"] == {"reasoning_lead": 0, "variables": {"enable_thinking": False}}
    assert glm.decode(answer.rows[0]["input_ids"]).endswith("</think>")


def test_columns_of_a_table_become_json(glm, tmp_path):
    import pyarrow.parquet

    row = {"question": "Q", "score": float("nan"), "day": datetime.date(2026, 1, 2)}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "rows.parquet")
    (sample,) = glm.tokenize_file(tmp_path / "rows.parquet", objective="grpo").rows
    assert sample["facts"]["columns"] == {"score": None, "day": "2026-01-02"}


@pytest.mark.parametrize(
    ("row", "complaint"),
    [
        ({"problem": "Q"}, "--columns OLD=NEW"),
        (chat(), "no messages"),
        (chat(assistant("A")), "nothing before its answer"),
        ({"input_ids": []}, "list of token ids"),
    ],
)
def test_a_bad_prompt(glm, row, complaint):
    error = glm.tokenize(row, objective="grpo").error
    assert error.startswith(f"{glm.dataset}:1: ") and complaint in error


def prompts_with_system(model, row):
    return ask(op="prompts", model=str(model.folder), dataset=[row], options={"system": "S"})


@pytest.mark.parametrize("row", [{"question": "Q"}, {"prompt": "Q", "answer": "4"}, chat(system("S"), user("Q"))])
def test_the_system_option_opens_a_prompt_once(glm, row):
    sample = only_row(glm, row, system="S")
    assert sample["facts"]["context"] == [system("S"), user("Q")]
    assert sample["input_ids"] == prompts_with_system(glm, row).rows[0]["ids"]
    fields = {"text": "Q", "system": "S", "chat": True, "thinking": None, "options": {"system": "S"}}
    assert sample["input_ids"] == ask(op="prompt", model=str(glm.folder), **fields).result["ids"]


@pytest.mark.parametrize("row", [{"prompt": "2 + 2 ="}, {"input_ids": [1, 2]}])
def test_the_system_option_cannot_act_on_a_plain_prompt(glm, row):
    for answer in (glm.tokenize(row, objective="grpo", system="S"), prompts_with_system(glm, row)):
        assert answer.notes[-1].startswith("--system has no effect on 1 row ")


def test_the_system_option_is_no_question(glm):
    row = chat(assistant("A"))
    for answer in (glm.tokenize(row, objective="grpo", system="S"), prompts_with_system(glm, row)):
        assert "nothing before its answer" in answer.error
