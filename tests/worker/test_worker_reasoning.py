"""`--earlier-reasoning` decides what happens to turns whose reasoning the template drops."""

import pytest

from worker_helpers import assistant, call, chat, tool, user

ROW = chat(
    user("Q1"),
    assistant("A1", reasoning_content="R1"),
    user("Q2"),
    assistant("A2"),
    user("Q3"),
    assistant("<think>R3</think>A3"),
)
FIRST = "[gMASK]<sop><|user|>Q1<|assistant|><think>"
SECOND = "Q2<|assistant|><think></think>"
THIRD = "Q3<|assistant|><think>⟦R3</think>A3<|user|>⟧"


def test_template_trains_on_the_answer_and_says_so(glm):
    assert glm.preview(ROW) == [f"{FIRST}</think>⟦A1<|user|>⟧{SECOND}⟦A2<|user|>⟧{THIRD}"]
    (note,) = glm.tokenize(ROW, ROW).notes
    assert "2 assistant turns" in note
    assert "--earlier-reasoning" in note


def test_keep(glm):
    assert glm.preview(ROW, reasoning="keep") == [f"{FIRST}⟦R1</think>A1<|user|>⟧{SECOND}⟦A2<|user|>⟧{THIRD}"]
    assert glm.tokenize(ROW, reasoning="keep").notes == []


def test_keep_is_refused_if_the_template_drops_the_reasoning_anyway(qwen):
    error = qwen.tokenize(ROW, reasoning="keep").error
    assert error.startswith(f"{qwen.dataset}:1: messages[1]: ")
    assert "--earlier-reasoning keep" in error


def test_mask(glm):
    assert glm.preview(ROW, reasoning="mask") == [f"{FIRST}</think>A1<|user|>{SECOND}⟦A2<|user|>⟧{THIRD}"]
    assert "no loss on 1 assistant turn " in glm.tokenize(ROW, reasoning="mask").notes[0]


def test_split_labels_each_turn_once(glm):
    assert glm.preview(ROW, reasoning="split") == [
        f"{FIRST}⟦R1</think>A1<|user|>⟧",
        f"{FIRST}</think>A1<|user|>{SECOND}⟦A2<|user|>⟧",
        f"{FIRST}</think>A1<|user|>{SECOND}A2<|user|>{THIRD}",
    ]
    answer = glm.tokenize(ROW, ROW, reasoning="split")
    assert [row["line"] for row in answer.rows] == [1, 1, 1, 2, 2, 2]
    assert ["split 2 conversations" in note for note in answer.notes] == [True]


def test_split_keeps_the_calls_of_a_round_together(glm):
    calling = assistant("", reasoning_content="R1", tool_calls=[call({})])
    row = chat(user("Q1"), calling, tool("T"), assistant("A", reasoning_content="R2"), user("Unanswered"))
    assert glm.preview(row, reasoning="split") == [
        f"{FIRST}⟦R1</think><tool_call>sunset</tool_call><|observation|>⟧<tool_response>T</tool_response>"
        "<|assistant|><think>⟦R2</think>A<|user|>⟧"
    ]


def test_split_refuses_reasoning_that_it_cannot_save(chatml):
    error = chatml.tokenize(chat(user("Q"), assistant("A", reasoning_content="R")), reasoning="split").error
    assert "never prints this turn's reasoning" in error


@pytest.mark.parametrize("policy", ["keep", "mask", "split"])
def test_a_conversation_that_loses_nothing_is_left_alone(glm, policy):
    row = chat(user("Q1"), assistant("A1"), user("Q2"), assistant("A2", reasoning_content="R2"))
    assert glm.preview(row, reasoning=policy) == glm.preview(row)
    assert glm.tokenize(row, reasoning=policy).notes == []


def test_an_unknown_policy(glm):
    assert "split, template, keep, mask" in glm.tokenize(ROW, reasoning="drop").error
