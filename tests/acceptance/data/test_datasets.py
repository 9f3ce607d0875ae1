"""Rows of token ids, and samples that are too long."""

import json

import pytest

import product
import tiny

pytestmark = pytest.mark.usefixtures("warm_worker")

GOOD = {"input_ids": [5, 6, 7]}
BAD_ROWS = {
    "not an object": [5, 6],
    "no ids": {"input_ids": []},
    "negative id": {"input_ids": [5, -100]},
    "fractional id": {"input_ids": [5, 6.5]},
    "id beyond 32 bits": {"input_ids": [5, 2**32 + 6]},
    "fewer labels": GOOD | {"labels": [6, 7]},
    "label -1": GOOD | {"labels": [-1, 6, 7]},
    "padding between tokens": GOOD | {"attention_mask": [1, 0, 1]},
}


@pytest.fixture
def samples():
    """With --max-length 10 two are too long, and the last keeps none of its labels."""
    return tiny.make_samples(0, lengths=[9, 11, 10, 40])


@pytest.fixture
def preview(tmp_path, llama, samples):
    return [
        "preview --json --max-length 10 --model",
        llama,
        "--dataset",
        tiny.write_dataset(samples, tmp_path / "d.jsonl"),
    ]


def samples_in(text: str) -> list[dict]:
    return [{key: row[key] for key in ("input_ids", "labels")} for row in map(json.loads, text.splitlines())]


def test_truncation_keeps_the_first_tokens_and_is_counted_aloud(preview, samples):
    result = product.attempt(*preview, "--overlong truncate")
    assert samples_in(result.stdout) == [{key: tokens[:10] for key, tokens in sample.items()} for sample in samples]
    assert "2 of 4 samples (50.0%) truncated" in result.stderr
    assert "1 of 4 samples (25.0%) without a token that carries loss" in result.stderr


def test_dropping_keeps_the_other_samples_and_is_counted_aloud(preview, samples):
    result = product.attempt(*preview, "--overlong drop")
    assert samples_in(result.stdout) == samples[::2]
    assert "2 of 4 samples (50.0%) dropped" in result.stderr


def test_overlong_error_names_the_first_long_row(preview):
    assert "d.jsonl:2" in product.error(*preview, "--overlong error")


def test_dropping_every_sample_is_an_error(preview):
    assert "--max-length 5" in product.error(*preview, "--overlong drop --max-length 5")


def test_training_sees_the_truncated_samples(tmp_path, llama, samples):
    [step] = product.train(
        llama,
        tiny.write_dataset(samples, tmp_path / "d.jsonl"),
        tmp_path / "out",
        "--max-length 10 --overlong truncate",
    )
    assert step["tokens"] == 9 + 10 + 10 + 10


def test_byte_order_mark_crlf_and_blank_lines_are_accepted(tmp_path, llama):
    dataset = tmp_path / "d.jsonl"
    dataset.write_bytes(f"\ufeff{json.dumps(GOOD)}\r\n\r\n  \r\n{json.dumps(GOOD | {'labels': None})}".encode())
    assert [sample["input_ids"] for sample in product.preview(llama, dataset)] == [GOOD["input_ids"]] * 2


@pytest.mark.parametrize("row", BAD_ROWS.values(), ids=BAD_ROWS)
def test_bad_row_is_named_by_its_line_with_blank_ones_counted(tmp_path, llama, row):
    dataset = tmp_path / "d.jsonl"
    dataset.write_text(f"{json.dumps(GOOD)}\n\n{json.dumps(row)}\n")
    assert f"{dataset}:3" in product.error("eval --model", llama, "--dataset", dataset)


@pytest.mark.parametrize("content", [None, "", "\n\n"], ids=["absent", "empty", "blank"])
def test_dataset_without_rows_is_named(tmp_path, llama, dataset, content):
    empty = tmp_path / "second.jsonl"
    if content is not None:
        empty.write_text(content)
    assert str(empty) in product.error("eval --model", llama, "--dataset", dataset, "--dataset", empty)


def test_logprobs_never_replace_the_dataset(llama, dataset):
    before = dataset.read_bytes()
    assert "--logprobs" in product.error("eval --model", llama, "--dataset", dataset, "--logprobs", dataset)
    assert dataset.read_bytes() == before


def test_logprobs_may_go_down_a_pipe(llama, dataset):
    output = product.run("eval --json --logprobs /dev/stdout --model", llama, "--dataset", dataset)
    *samples, _ = map(json.loads, output.splitlines())
    assert [len(sample["logprobs"]) + 1 for sample in samples] == tiny.LENGTHS


def test_by_default_a_text_has_windows_and_an_answer_stays_whole_up_to_the_context(tmp_path, llama):
    model = tiny.write_variant(llama, tmp_path / "m", max_position_embeddings=5000)
    text, answer = {"input_ids": [5] * 9000}, {"input_ids": [5] * 5000, "labels": [-100] * 9 + [5] * 4991}
    samples = product.preview(model, tiny.write_dataset([text, answer], tmp_path / "rows.jsonl"))
    assert [len(sample["input_ids"]) for sample in samples] == [4096, 4096, 810, 5000]
    longer = tiny.write_dataset([{key: [*values, 5] for key, values in answer.items()}], tmp_path / "longer.jsonl")
    message = product.error("preview --model", model, "--dataset", longer)
    assert "longer.jsonl:1" in message and "context of 5000" in message and "--overlong" in message
