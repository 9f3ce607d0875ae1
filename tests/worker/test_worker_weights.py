"""Real weights on rows, messages and tokens under `sft`."""

import itertools

import pytest

from worker_helpers import TOOLS, assistant, call, chat, user

ROWS = [
    chat(user("Q"), assistant("A")),
    {"instruction": "Q", "output": "A"},
    {"prompt": "Q", "completion": "A"},
    {"text": "A text."},
    {"input_ids": [1, 2, 3], "labels": [-100, 2, 3]},
]


def weighed(model, row, **options):
    """For each sample, its stretches of text that carry loss, each with its weight."""
    samples = []
    for sample in model.tokenize(row, **options).rows:
        tokens = zip(sample["input_ids"], sample["labels"], sample["weights"], strict=True)
        runs = itertools.groupby(tokens, lambda token: None if token[1] == -100 else token[2])
        samples.append([(model.decode([each[0] for each in run]), weight) for weight, run in runs if weight])
    return samples


@pytest.mark.parametrize("row", ROWS)
@pytest.mark.parametrize("weight", [0.25, -2, "-1.5"])
def test_a_row_of_any_layout_has_a_weight(glm, row, weight):
    plain, one, weighted = glm.tokenize(row, row | {"weight": 1.0}, row | {"weight": weight}).rows
    assert "weights" not in plain and "weights" not in one
    assert (weighted["input_ids"], weighted["labels"]) == (plain["input_ids"], plain["labels"])
    assert weighted["weights"] == [0 if label == -100 else float(weight) for label in plain["labels"]]


def test_weights_of_rows_and_messages_multiply(glm):
    turns = [assistant("A1", weight=-0.5), assistant("A2", weight=0), assistant("A3"), assistant("A4", weight=3)]
    row = chat(*(message for turn in turns for message in (user("Q"), turn)), weight=2)
    assert weighed(glm, row) == [[("A1<|user|>", -1), ("A3<|user|>", 2), ("A4<|user|>", 6)]]
    assert "A2<|user|>" in glm.preview(row)[0] and "⟦A2" not in glm.preview(row)[0]


def test_a_weight_wins_over_loss_on(glm):
    row = chat(user("Q"), assistant("A1", weight=0.5), user("Q"), assistant("A2"), user("Q"), assistant("A3"))
    assert weighed(glm, row, loss_on="last-turn") == [[("A1<|user|>", 0.5), ("A3<|user|>", 1)]]


def test_each_round_of_a_split_conversation_keeps_its_weight(glm):
    first, second = assistant("A1", reasoning_content="R", weight=2), assistant("A2", weight=3)
    expected = [[("R</think>A1<|user|>", 2)], [("A2<|user|>", 3)]]
    assert weighed(glm, chat(user("Q"), first, user("Q"), second), reasoning="split") == expected


def test_a_call_in_a_message_of_its_own_has_the_weight_of_its_turn(glm):
    calling = {"role": "tool_call", "content": call({})}
    ((only,),) = weighed(glm, chat(user("Q"), assistant("A", weight=2), calling, tools=TOOLS))
    assert only[0].endswith("<|observation|>") and only[1] == 2
    assert "same" in glm.tokenize(chat(user("Q"), assistant("A", weight=2), calling | {"weight": 3})).error


def test_weights_of_tokens_follow_labels_masks_and_padding(glm):
    row = {"input_ids": [0, 1, 2, 3, 4, 5], "labels": [0, -100, 2, 3, 4, 5], "weights": [9, 9, 0, -1, 0.5, 9]}
    (sample,) = glm.tokenize(row | {"attention_mask": [0, *[1] * 5], "loss_mask": [*[1] * 5, 0], "weight": 2}).rows
    assert sample["labels"] == [-100, -100, 3, 4, -100]
    assert sample["weights"] == [0, 0, -2, 1, 0]


def test_weights_of_0_and_1_are_a_mask(glm):
    (sample,) = glm.tokenize({"input_ids": [1, 2, 3], "weights": [0, 1, 1.0]}).rows
    assert sample["labels"] == [-100, 2, 3] and "weights" not in sample


def test_a_column_of_a_table_can_be_the_weight(glm):
    answer = glm.tokenize_bytes(b"text,advantage\nA,-0.5\n", "rows.csv", columns={"advantage": "weight"})
    assert set(answer.rows[0]["weights"]) == {-0.5}


@pytest.mark.parametrize(
    ("row", "complaint"),
    [
        (ROWS[0] | {"weight": "heavy"}, "finite number"),
        (ROWS[0] | {"weight": "nan"}, "finite number"),
        (ROWS[0] | {"weight": 1e39}, "finite number"),
        (ROWS[0] | {"weight": 10**400}, "finite number"),
        (chat(user("Q"), assistant("A", weight=1e30), weight=1e30), "product"),
        (chat(user("Q"), assistant("A", weight=[1])), 'messages[1]: "weight" is [1]'),
        (chat(user("Q", weight=0.5), assistant("A")), "only the assistant"),
        (chat(user("Q"), assistant([{"type": "text", "text": "A", "weight": 0.5}])), "whole message"),
        ({"input_ids": [1, 2], "weights": [0.5]}, "each of the 2 input_ids"),
        ({"input_ids": [1, 2], "weights": [0.5, None]}, 'entry 1 of "weights"'),
    ],
)
def test_a_bad_weight(glm, row, complaint):
    error = glm.tokenize(row).error
    assert error.startswith(f"{glm.dataset}:1: ") and complaint in error
