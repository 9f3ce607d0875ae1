"""Megatron's corpora, one long text, and what a cache of plain text takes."""

import json
import shutil
import struct

import numpy as np
import pytest
import torch

import product
import tiny

CODES = {np.uint16: 8, np.int32: 4, np.int64: 5}


def write_corpus(prefix, documents, dtype=np.uint16):
    """Each document is a list of sequences."""
    sequences = [sequence for document in documents for sequence in document]
    lengths = np.array([len(sequence) for sequence in sequences], np.int32)
    offsets = (lengths.cumsum(dtype=np.int64) - lengths) * dtype().itemsize
    borders = np.cumsum([0] + [len(document) for document in documents], dtype=np.int64)
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, CODES[dtype], len(sequences), len(borders))
    prefix.with_suffix(".idx").write_bytes(header + lengths.tobytes() + offsets.tobytes() + borders.tobytes())
    np.concatenate(sequences).astype(dtype).tofile(prefix.with_suffix(".bin"))
    return prefix.with_suffix(".bin")


@pytest.mark.parametrize("dtype", CODES)
def test_corpus_trains_as_its_rows_do_and_is_not_copied(tmp_path, monkeypatch, glm, dtype):
    monkeypatch.setenv("GLOAM_CACHE", str(tmp_path / "cache"))
    documents = [[[5, 6], [7, 8]], [], [[9, 10]], [list(range(3, 50))]]
    corpus = write_corpus(tmp_path / "corpus", documents, dtype)
    joined = [[token for sequence in document for token in sequence] for document in documents if document]
    rows = tiny.write_dataset([{"input_ids": ids} for ids in joined], tmp_path / "rows.jsonl")
    for name in ("corpus.bin", "corpus.idx", "corpus", "corpus.*"):
        assert [sample["input_ids"] for sample in product.preview(glm, tmp_path / name)] == joined
    for data in (corpus, rows):
        options = "--max-length 16 --batch-size 2 --output-dir"
        said = product.messages("train --model", glm, "--dataset", data, options, tmp_path / data.suffix[1:])
        assert ("1 empty document" in said) == (data == corpus)
    found, wanted = ([step["loss"] for step in product.steps(tmp_path / name)] for name in ("bin", "jsonl"))
    assert found == wanted
    assert not list((tmp_path / "cache").rglob("*.tokens"))


def test_damaged_or_foreign_corpus_is_refused(tmp_path, glm):
    corpus = write_corpus(tmp_path / "corpus", [[[5, 6, 7]], [[9, 60000]]])
    preview = ["preview --model", glm, "--dataset", corpus]
    assert "corpus.bin:2: the document has the id 60000" in product.error(*preview)
    assert "sft" in product.error(*preview, "--objective dpo")
    index = corpus.with_suffix(".idx")
    whole = index.read_bytes()
    for damaged in (b"", whole[:40], whole[:18] + b"\xff" * 8 + whole[26:], whole[:34] + b"\x09" + whole[35:]):
        index.write_bytes(damaged)
        assert "corpus.idx" in product.error(*preview)
    index.write_bytes(whole)
    corpus.write_bytes(corpus.read_bytes()[:-2])
    assert "another size" in product.error(*preview)
    index.unlink()
    assert "corpus.idx is missing" in product.error(*preview)


@pytest.mark.parametrize("length", [16, 50])
def test_one_long_text_holds_out_its_end_at_any_length(tmp_path, llama, length):
    torch.manual_seed(0)
    ids = torch.randint(3, 60, (401,)).tolist()
    text = tiny.write_dataset([{"input_ids": ids}], tmp_path / "text.jsonl")
    end = tiny.write_dataset([{"input_ids": ids[360:]}], tmp_path / "end.jsonl")
    common = ["--model", llama, "--max-length", length]
    product.run("train --learning-rate 0 --eval-share 0.1 --dataset", text, *common, "--output-dir", tmp_path / "out")
    assert sum(step["labelled_tokens"] for step in product.steps(tmp_path / "out")) == 360
    held_out = json.loads((tmp_path / "out/metrics.jsonl").read_text().splitlines()[-1])
    assert held_out["eval_labelled_tokens"] == 40
    assert held_out["eval_loss"] == pytest.approx(product.report("eval --dataset", end, *common)["loss"])
    assert held_out["eval_loss"] == pytest.approx(
        product.report("eval --eval-share 0.1 --dataset", text, *common)["loss"]
    )


def test_text_is_cached_once_for_a_tokenizer_in_four_bytes_a_token(tmp_path, monkeypatch, chat_model):
    monkeypatch.setenv("GLOAM_CACHE", str(tmp_path / "cache"))
    text = tmp_path / "book.txt"
    text.write_text("Dusk fell over the quiet hills. " * 3000)
    options = "--tuner full --max-length 32 --max-steps 1 --save-last --rope-theta 50000"
    product.run("train --model", chat_model, "--dataset", text, options, "--output-dir", tmp_path / "run")
    for model in (
        shutil.copytree(chat_model, tmp_path / "copy"),
        tmp_path / "run/final",
        tmp_path / "run/checkpoint-1",
    ):
        assert "Tokenizing" not in product.messages("prepare --model", model, "--dataset", text)
    [store] = (tmp_path / "cache").rglob("*.tokens")
    assert store.stat().st_size < 4.1 * sum(len(sample["input_ids"]) for sample in product.preview(chat_model, text))
