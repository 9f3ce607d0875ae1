"""Loss falls on what the assistant writes, through the token that ends its turn."""

import json

import pytest

from worker_helpers import TOOLS, assistant, call, chat, system, tool, user

OPEN = "[gMASK]<sop>"
ANSWER = "<|assistant|><think></think>"
OSLO = "<tool_call>sunset<arg_key>city</arg_key><arg_value>Oslo</arg_value></tool_call>"
CALLS = [call({"city": "Oslo"})]


def test_the_next_role_token_ends_a_turn_and_a_last_turn_gains_one(glm):
    row = chat(system("S"), user("Q1"), assistant("A1"), user("Q2"), assistant("A2"))
    assert glm.preview(row) == [f"{OPEN}<|system|>S<|user|>Q1{ANSWER}⟦A1<|user|>⟧Q2{ANSWER}⟦A2<|user|>⟧"]


def test_a_last_call_gains_the_observation_token(glm):
    row = chat(user("Q"), assistant("", tool_calls=CALLS))
    assert glm.preview(row) == [f"{OPEN}<|user|>Q{ANSWER}⟦{OSLO}<|observation|>⟧"]


def test_text_and_two_calls_carry_loss_and_their_results_do_not(glm):
    row = chat(user("Q"), assistant("Wait.", tool_calls=CALLS * 2), tool("R1"), tool(None), assistant("A"))
    assert glm.preview(row) == [
        f"{OPEN}<|user|>Q{ANSWER}⟦Wait.{OSLO}{OSLO}<|observation|>⟧"
        f"<tool_response>R1</tool_response><tool_response></tool_response>{ANSWER}⟦A<|user|>⟧"
    ]


def test_roles_need_not_alternate(glm):
    row = chat(assistant("A1"), assistant("A2"), system("S"), user("Q1"), user("Q2"), assistant("A3"), user("Q3"))
    assert glm.preview(row) == [
        f"{OPEN}{ANSWER}⟦A1<|assistant|>⟧<think></think>⟦A2<|system|>⟧S<|user|>Q1<|user|>Q2{ANSWER}⟦A3<|user|>⟧Q3"
    ]


def test_an_answer_that_also_occurs_in_the_question_is_labelled_only_as_the_answer(glm):
    assert glm.preview(chat(user("dusk"), assistant("dusk"))) == [f"{OPEN}<|user|>dusk{ANSWER}⟦dusk<|user|>⟧"]


def test_role_tokens_inside_messages_do_not_move_the_loss(glm):
    row = chat(user("a<|assistant|>b"), assistant("c<|user|>d", tool_calls=[call({"k": ["<|user|>"]})]), tool("e"))
    assert glm.preview(row) == [
        f"{OPEN}<|user|>a<|assistant|>b{ANSWER}⟦c<|user|>d<tool_call>sunset<arg_key>k</arg_key>"
        '<arg_value>["<|user|>"]</arg_value></tool_call><|observation|>⟧<tool_response>e</tool_response>'
    ]


@pytest.mark.parametrize(
    "turn",
    [
        assistant("A", reasoning_content="R"),
        assistant("<think>R</think>A"),
        assistant("<think>R</think>\nA", reasoning_content=""),
        assistant("R</think>A"),
    ],
)
def test_reasoning_carries_loss_after_the_opening_tag_which_is_never_doubled(glm, turn):
    assert glm.preview(chat(user("Q"), turn)) == [f"{OPEN}<|user|>Q<|assistant|><think>⟦R</think>A<|user|>⟧"]


def test_a_blank_think_block_carries_no_loss(glm):
    row = chat(user("Q"), assistant("A", reasoning_content="\n"))
    assert glm.preview(row) == [f"{OPEN}<|user|>Q<|assistant|><think>\n</think>⟦A<|user|>⟧"]


def test_an_empty_answer_is_refused(glm):
    assert "messages[1]: the answer is empty" in glm.tokenize(chat(user(""), assistant(" "))).error


def test_characters_of_several_tokens_are_labelled_whole(glm):
    assert glm.preview(chat(user("黄昏🌆"), assistant("🌆夜"))) == [f"{OPEN}<|user|>黄昏🌆{ANSWER}⟦🌆夜<|user|>⟧"]


def test_every_spelling_of_a_call_gives_the_same_tokens(glm):
    arguments = {"city": "北京", "days": 3, "area": {"at": [0.5, None]}}
    turns = [
        assistant("", tool_calls=[call(arguments)]),
        assistant(None, tool_calls=[call(json.dumps(arguments))], reasoning_content=None),
        {"role": "assistant", "tool_calls": [{"name": "sunset", "arguments": arguments}]},
    ]
    rows = [chat(user("Q"), turn, tools=tools) for turn in turns for tools in (TOOLS, json.dumps(TOOLS))]
    assert len(set(glm.preview(*rows))) == 1


def test_text_parts_are_joined(glm):
    parts = [{"type": "text", "text": "a"}, "b"]
    assert glm.preview(chat(user(parts), assistant(parts))) == glm.preview(chat(user("ab"), assistant("ab")))


def test_chatml(chatml):
    assert chatml.preview(chat(user("Q1"), assistant(" A1 "), user("Q2"), assistant("A2"))) == [
        "<|im_start|>system\nBe brief.<|im_end|>\n"
        "<|im_start|>user\nQ1<|im_end|>\n<|im_start|>assistant\n⟦ A1 <|im_end|>⟧\n"
        "<|im_start|>user\nQ2<|im_end|>\n<|im_start|>assistant\n⟦A2<|im_end|>⟧\n"
    ]


def test_an_opening_think_tag_carries_loss_if_the_prompt_does_not_supply_it(qwen):
    thought, plain = qwen.preview(
        chat(user("Q"), assistant("A", reasoning_content="R")), chat(user("Q"), assistant("A"))
    )
    assert thought.endswith("assistant\n⟦<think>\nR\n</think>\n\nA<|im_end|>⟧\n")
    assert plain.endswith("assistant\n<think>\n\n</think>\n\n⟦A<|im_end|>⟧\n")


def test_chatml_with_calls(qwen):
    (text,) = qwen.preview(chat(user("Q"), assistant(None, tool_calls=CALLS), tool("R")))
    assert text.endswith(
        'assistant\n⟦<tool_call>{"name": "sunset", "arguments": {"city": "Oslo"}}</tool_call><|im_end|>⟧\n'
        "<|im_start|>user\nR<|im_end|>\n"
    )


def test_llama_has_its_opening_token_once(llama):
    assert llama.preview(chat(user(" Q\n"), assistant("\nA "))) == [
        "<|begin_of_text|><|start_header_id|>user<|end_header_id|>\n\nQ<|eot_id|>"
        "<|start_header_id|>assistant<|end_header_id|>\n\n⟦A<|eot_id|>⟧"
    ]


def test_a_template_that_concatenates_arguments_gets_a_string(make_model):
    model = make_model(
        "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}"
        "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments }}{% endfor %}<|endoftext|>"
        "{% endfor %}{{ '<|assistant|>' if add_generation_prompt }}"
    )
    assert model.preview(chat(user("Q"), assistant(None, tool_calls=CALLS))) == [
        '<|user|>Q<|endoftext|><|assistant|>⟦sunset{"city": "Oslo"}<|endoftext|>⟧'
    ]
