"""Pairs and labelled answers, as other trainers' datasets have them."""

import csv
import io
import json
from types import SimpleNamespace

import pytest

from worker_helpers import TOOLS, Model, assistant, call, chat, system, tool, user

ASKED = [user("Q1"), assistant("A1"), user("Q2")]
GOOD, BAD = assistant("Yes."), assistant("No.")
PAIR = {"prompt": ASKED, "chosen": [GOOD], "rejected": [BAD]}
PLAIN = {"prompt": "The sky is", "chosen": " blue.", "rejected": " green."}
TOKENS = {"chosen": {"input_ids": [1, 2, 3], "labels": [-100, 2, 3]}, "rejected": {"input_ids": [1, 4]}}


def sharegpt(message):
    return {"from": {"user": "human", "assistant": "gpt"}[message["role"]], "value": message["content"]}


def as_csv(*rows):
    text = io.StringIO()
    writer = csv.DictWriter(text, rows[0])
    writer.writeheader()
    writer.writerows({key: v if isinstance(v, str) else json.dumps(v) for key, v in row.items()} for row in rows)
    return text.getvalue().encode()


def tokens_of(answer):
    assert answer.result
    return [(row["input_ids"], row["labels"]) for row in answer.rows]


def last_turns(model, *before, **settings):
    """What `sft` makes of each side, when it teaches only the last turn."""
    return model.preview(*(chat(*before, answer, **settings) for answer in (GOOD, BAD)), loss_on="last-turn")


LAYOUTS = {
    "TRL": PAIR,
    "TRL, implicit": {"chosen": [*ASKED, GOOD], "rejected": [*ASKED, BAD]},
    "TRL, a prompt that ends early": {"prompt": ASKED[:2], "chosen": [ASKED[2], GOOD], "rejected": [ASKED[2], BAD]},
    "a repeated prompt": {"prompt": ASKED, "chosen": [*ASKED, GOOD], "rejected": [*ASKED, BAD]},
    "strings after messages": {"prompt": ASKED, "chosen": "Yes.", "rejected": "No."},
    "UltraFeedback": {
        "prompt": "Q1",
        "prompt_id": "f0",
        "chosen": [*ASKED, GOOD],
        "rejected": [*ASKED, BAD],
        "messages": [*ASKED, GOOD],
        "score_chosen": 8.0,
        "score_rejected": 3.5,
    },
    "Alpaca": {"instruction": "Q2", "input": "", "history": [["Q1", "A1"]], "chosen": "Yes.", "rejected": "No."},
    "ShareGPT": {"conversations": list(map(sharegpt, ASKED)), "chosen": sharegpt(GOOD), "rejected": sharegpt(BAD)},
    "ms-swift": chat(*ASKED, GOOD, rejected_response="No."),
    "ms-swift, a list": chat(*ASKED, GOOD, rejected_response=[BAD]),
    "ms-swift, messages": chat(*ASKED, GOOD, rejected_messages=[*ASKED, BAD]),
    "ms-swift, a query": {"query": "Q2", "history": [["Q1", "A1"]], "response": "Yes.", "rejected_response": "No."},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_same_pair(glm, layout):
    row, expected = LAYOUTS[layout], last_turns(glm, *ASKED)
    assert glm.preview(row, objective="dpo") == glm.preview(row, objective="kto") == expected
    from_table = glm.tokenize_bytes(as_csv(row), "pairs.csv", objective="dpo")
    assert tokens_of(from_table) == tokens_of(glm.tokenize(row, objective="dpo"))
    assert not any("no loss" in note or "differ" in note for note in from_table.notes)


@pytest.mark.parametrize("key", ["question", "prompt"])
def test_a_system_message_beside_strings(chatml, key):
    rows = [{"system": text, key: "Q", "chosen": "Yes.", "rejected": "No."} for text in ("S", "", None)]
    expected = last_turns(chatml, system("S"), user("Q")) + last_turns(chatml, user("Q")) * 2
    assert chatml.preview(*rows, objective="dpo") == expected


def test_conversations_may_open_with_the_assistant(glm):
    before = [assistant("Hello."), user("Q")]
    row = {"chosen": [*before, GOOD], "rejected": [*before, BAD]}
    assert glm.preview(row, objective="dpo") == last_turns(glm, *before)


def test_all_turns_of_an_answer_carry_loss(glm):
    trace = [assistant("", tool_calls=[call({})]), tool("18:42"), GOOD]
    row = chat(user("Q"), *trace, rejected_response="No.", tools=TOOLS)
    expected = glm.preview(chat(user("Q"), *trace, tools=TOOLS), chat(user("Q"), BAD, tools=TOOLS))
    assert glm.preview(row, objective="dpo") == expected


def test_reasoning_in_the_prompt_splits_nothing(glm):
    thought = [user("Q1"), assistant("A1", reasoning_content="R"), user("Q2")]
    assert glm.preview(PAIR | {"prompt": thought}, objective="dpo", reasoning="split") == last_turns(glm, *thought)
    row = PAIR | {"chosen": [*thought[1:], GOOD]}
    assert "--earlier-reasoning" in glm.tokenize(row, objective="dpo", reasoning="split").error


def test_both_sides_have_their_row_number_and_a_bad_row_is_skipped_whole(glm):
    broken = [PAIR | {"rejected": [assistant("<think>R")]}, TOKENS | {"rejected": {"input_ids": [1, 2], "labels": [1]}}]
    answer = glm.tokenize(PAIR, *broken, PLAIN, objective="dpo", bad_rows="skip")
    assert [row["number"] for row in answer.rows] == [1, 1, 4, 4]
    assert "skipped 2 bad rows, the first at line 2: rejected[0]" in answer.notes[0]


@pytest.mark.parametrize("spell", [dict, json.dumps, repr])
def test_tokens_need_no_tokenizer(tmp_path, spell):
    model = Model(tmp_path, tmp_path / "data.jsonl")
    row = {key: spell(side) for key, side in TOKENS.items()}
    assert tokens_of(model.tokenize(row, objective="dpo")) == [([1, 2, 3], [-100, 2, 3]), ([1, 4], [1, 4])]


@pytest.mark.parametrize("side", [[*ASKED, GOOD], "The sky is blue.", TOKENS["chosen"]])
def test_equal_sides_are_counted(glm, side):
    answer = glm.tokenize({"chosen": side, "rejected": side}, PAIR, objective="dpo")
    assert len(answer.rows) == 4 and any("the same in 1 pair" in note for note in answer.notes)


def test_sides_with_different_prompts_are_counted(glm):
    answer = glm.tokenize({"chosen": [user("Q"), GOOD], "rejected": [user("q"), BAD]}, objective="dpo")
    assert answer.notes == ["the chosen and the rejected side differ before their answers in 1 pair"]


def test_a_rejected_answer_may_be_empty(glm):
    assert glm.preview(PAIR | {"rejected": ""}, objective="dpo")[1].endswith("</think>⟦<|user|>⟧")


def test_the_chosen_answers_set_the_manner(glm):
    row = PAIR | {"chosen": [assistant("Yes.", reasoning_content="R")]}
    assert glm.tokenize(row, objective="dpo").result["manner"]["reasoning_lead"] == 1


@pytest.mark.parametrize(
    ("row", "complaint"),
    [
        ({"prompt": "Q", "chosen": "A"}, 'needs "chosen" and "rejected", but the row has "prompt", "chosen"'),
        ({"chosen": "Yes.", "rejected": "No."}, "share no prompt"),
        ({"chosen": [GOOD], "rejected": [BAD]}, "share no prompt"),
        (PAIR | {"chosen": ""}, "chosen: the answer is empty"),
        (PLAIN | {"chosen": ""}, "chosen: the answer is empty"),
        (PAIR | {"rejected": []}, '"rejected" has no assistant turn'),
        (PAIR | {"rejected": 3}, '"rejected" must be a string'),
        (PAIR | {"chosen": [*ASKED, GOOD]}, "one form"),
        (chat(*ASKED, GOOD, chosen="Yes.", rejected="No."), "--columns chosen="),
        (LAYOUTS["UltraFeedback"] | {"prompt": "Another question."}, 'never see "prompt"'),
        (PAIR | {"weight": 0.5}, "only --objective sft"),
        (PAIR | {"rejected": [BAD | {"weight": 2}]}, "rejected: the answer has weights"),
        (PAIR | {"loss": False}, "switches the row off"),
        (PAIR | {"rejected": [BAD | {"loss": False}]}, "rejected: no token"),
        (TOKENS | {"rejected": "No."}, "only one side"),
        (TOKENS | {"rejected": {"input_ids": [1, 2], "labels": [1, -100]}}, "rejected: no token"),
        (TOKENS | {"rejected": {"input_ids": [1, 2], "prompt_len": 1}}, 'rejected: "prompt_len"'),
        (TOKENS | {"chosen": {"input_ids": []}}, "chosen: input_ids is []"),
    ],
)
def test_a_bad_pair(glm, row, complaint):
    error = glm.tokenize(PAIR, row, objective="dpo").error
    assert error.startswith(f"{glm.dataset}:2: ") and complaint in error


def as_trl_reads(model, row):
    """The tokens and labels of both sides, from the trainer's own preparation of a dataset."""
    import datasets
    import transformers
    import trl

    tokenizer = transformers.AutoTokenizer.from_pretrained(model.folder)
    trainer = SimpleNamespace(_tokenizer=tokenizer)
    settings = SimpleNamespace(dataset_num_proc=None, max_length=None)
    (read,) = trl.DPOTrainer._prepare_dataset(trainer, datasets.Dataset.from_list([row]), tokenizer, settings, "train")
    prompt = read["prompt_ids"]
    return [(prompt + read[key], [-100] * len(prompt) + read[key]) for key in ("chosen_ids", "rejected_ids")]


@pytest.mark.parametrize(
    "row",
    [
        PLAIN,
        PLAIN | {"chosen": " blue.<|end_of_text|>"},
        {"prompt": "It is ", "chosen": "the sun.", "rejected": "42"},
        {"chosen": "Human: Sky?\n\nAssistant: It is blue.", "rejected": "Human: Sky?\n\nAssistant: It is green."},
        {"chosen": "The sky is the sea.", "rejected": "The sky is there."},
        {"chosen": "The sky is blue.", "rejected": "The sky is blue. Or green."},
    ],
)
def test_plain_pairs_have_the_tokens_and_labels_of_trl(llama, row):
    assert tokens_of(llama.tokenize(row, objective="dpo")) == as_trl_reads(llama, row)


@pytest.mark.parametrize("layout", ["TRL", "TRL, implicit"])
def test_conversations_differ_from_trl_only_in_the_loss_after_the_end_token(chatml, layout):
    expected = [(ids, [*labels[:-1], -100]) for ids, labels in as_trl_reads(chatml, LAYOUTS[layout])]
    assert tokens_of(chatml.tokenize(LAYOUTS[layout], objective="dpo")) == expected


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": ASKED, "completion": [BAD], "label": False},
        chat(*ASKED, BAD, label=False),
        chat(*ASKED, BAD, user("Thanks."), label=False),
        {"conversations": list(map(sharegpt, [*ASKED, BAD])), "kto_tag": False},
        {"instruction": "Q2", "history": [["Q1", "A1"]], "output": "No.", "kto_tag": False},
    ],
)
def test_a_label_is_about_the_last_answer_which_ends_the_sample(chatml, row):
    assert chatml.preview(row, objective="kto") == [last_turns(chatml, *ASKED)[1].removesuffix("\n")]
    answer = chatml.tokenize(row, objective="kto")
    assert answer.rows[0]["facts"] == {"desirable": False} and not answer.notes


@pytest.mark.parametrize("row", [{"prompt": "Q", "completion": "A"}, {"input_ids": [1, 2], "labels": [-100, 2]}])
def test_labels_as_people_save_them(glm, row):
    labels = [True, False, 1, 0, 1.0, 0.0, "true", "False", " TRUE", "0"]
    answer = glm.tokenize(*(row | {"label": label} for label in labels), PAIR, objective="kto")
    assert [each["facts"]["desirable"] for each in answer.rows] == [True, False] * 6
    assert tokens_of(answer)[:10] == tokens_of(glm.tokenize(row)) * 10


@pytest.mark.parametrize(
    ("row", "complaint"),
    [
        (chat(*ASKED, GOOD, label=0.5), '"label" is 0.5'),
        (chat(*ASKED, GOOD, label="maybe"), "true or 1"),
        (chat(*ASKED, GOOD, label=True, weight=2), "only --objective sft"),
        ({"input_ids": [1, 2], "weights": [1, 2], "label": True}, "only --objective sft"),
        ({"prompt": "Q", "completion": "", "label": True}, "empty"),
        ({"text": "A text.", "label": True}, "--objective sft"),
    ],
)
def test_a_bad_labelled_answer(glm, row, complaint):
    assert complaint in glm.tokenize(row, objective="kto").error


RATED = [{"prompt": "Q", "completion": "A", "label": 0}, chat(user("Q"), GOOD, kto_tag=False)]
WRONG_KINDS = [
    *((row, objective, "dpo") for row in (PAIR, PLAIN, TOKENS, LAYOUTS["ShareGPT"]) for objective in ("sft", "grpo")),
    (LAYOUTS["ms-swift"], "grpo", "dpo"),
    *((row, objective, "kto") for row in RATED for objective in ("dpo", "grpo")),
    (RATED[0], "sft", "kto"),
    (chat(user("Q"), BAD, label=False), "grpo", "kto"),
    *((row, objective, "grpo") for row in ({"prompt": "Q"}, chat(user("Q"))) for objective in ("sft", "dpo", "kto")),
    ({"prompt": [user("Q")], "solution": "42"}, "sft", "grpo"),
    *((row, each, "sft") for row in (chat(user("Q"), GOOD), {"input_ids": [1, 2]}) for each in ("dpo", "kto")),
    *(({"text": "A text."}, objective, "sft") for objective in ("dpo", "kto", "grpo")),
]


@pytest.mark.parametrize(("row", "objective", "suited"), WRONG_KINDS)
def test_the_wrong_kind_is_refused_with_the_objective_that_it_suits(glm, row, objective, suited):
    error = glm.tokenize(row, objective=objective).error
    assert error.startswith(f"{glm.dataset}:1: ") and f"--objective {suited}" in error
    assert f"--objective {suited}" in glm.tokenize_bytes(as_csv(row), "rows.csv", objective=objective).error


@pytest.mark.parametrize(
    ("row", "suited"),
    [(LAYOUTS["UltraFeedback"], "dpo"), (LAYOUTS["ms-swift"], "dpo"), (chat(*ASKED, BAD, label=False), "kto")],
)
def test_sft_says_what_it_leaves_unused(glm, row, suited):
    answer = glm.tokenize(row)
    assert len(answer.rows) == 1 and any(f"--objective {suited}" in note for note in answer.notes)


@pytest.mark.parametrize("objective", ["dpo", "kto"])
@pytest.mark.parametrize("row", LAYOUTS.values(), ids=LAYOUTS)
def test_the_system_option_opens_both_sides(glm, row, objective):
    expected = glm.preview(PAIR | {"system": "S"}, objective=objective)
    assert glm.preview(row, objective=objective, system="S") == expected


@pytest.mark.parametrize("row", [chat(*ASKED, GOOD, label=True), {"prompt": ASKED, "completion": [GOOD], "label": 1}])
def test_the_system_option_opens_a_rated_answer(glm, row):
    assert glm.preview(row, objective="kto", system="S") == glm.preview(row | {"system": "S"}, objective="kto")


def test_the_system_option_leaves_other_pairs_alone(glm):
    one_sided = {"chosen": [system("Own"), *ASKED, GOOD], "rejected": [*ASKED, BAD]}
    rows = [PAIR | {"system": "Own"}, one_sided, PLAIN, TOKENS]
    answer = glm.tokenize(*rows, objective="dpo", system="S")
    assert tokens_of(answer) == tokens_of(glm.tokenize(*rows, objective="dpo"))
    assert any(note.startswith("--system has no effect on 2 rows") for note in answer.notes)
