"""Text is tokenized once, and again whenever its tokens could differ."""

import os
import shutil
from pathlib import Path

import pytest
import transformers

import product
import tiny
from files import edit_unnoticed

TOOLS = [{"type": "function", "function": {"name": "sunset", "parameters": {}}}]
MESSAGES = [
    {"role": "user", "content": "What is dusk?"},
    {"role": "assistant", "content": "Twilight.", "reasoning_content": "Easy."},
    {"role": "user", "content": "And dawn?"},
    {"role": "assistant", "content": "The same."},
]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOAM_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def folder(tmp_path, chat_model):
    return shutil.copytree(chat_model, tmp_path / "model")


@pytest.fixture
def chats(tmp_path):
    return tiny.write_dataset([{"messages": MESSAGES, "tools": TOOLS, "source": "a diary"}], tmp_path / "chats.jsonl")


def forbid_the_worker(monkeypatch):
    monkeypatch.setenv("GLOAM_PYTHON", shutil.which("false"))


def text_of(folder, chats, *options) -> str:
    sample = product.preview(folder, chats, *options)[-1]
    return transformers.AutoTokenizer.from_pretrained(folder).decode(sample["input_ids"])


def test_rows_of_ids_need_no_python(tmp_path, glm, dataset, monkeypatch):
    forbid_the_worker(monkeypatch)
    assert len(product.train(glm, dataset, tmp_path / "out")) == 1


def test_worker_that_cannot_run_is_reported_with_the_remedy(chat_model, chats, monkeypatch):
    forbid_the_worker(monkeypatch)
    assert "GLOAM_PYTHON" in product.error("eval --model", chat_model, "--dataset", chats)


def test_second_run_needs_no_worker_and_repeats_its_notes(chat_model, chats, monkeypatch):
    first = product.attempt("eval --json --model", chat_model, "--dataset", chats)
    forbid_the_worker(monkeypatch)
    second = product.attempt("eval --json --model", chat_model, "--dataset", chats)
    assert (second.returncode, second.stdout) == (0, first.stdout)
    assert "source" in second.stderr


def test_each_change_to_data_template_tokenizer_or_options_is_followed(folder, chats):
    assert "Tools:" in text_of(folder, chats)
    edit_unnoticed(chats, "dusk", "dark")
    assert "What is dark?" in text_of(folder, chats)
    edit_unnoticed(folder / "chat_template.jinja", "Tools:", "Means:")
    assert "Means:" in text_of(folder, chats)
    edit_unnoticed(folder / "tokenizer.json", '"<sop>"', '"<sup>"')
    assert text_of(folder, chats).startswith("[gMASK]<sop>")  # A stale id would now read as <sup>.
    assert "Easy." in text_of(folder, chats, "--earlier-reasoning keep")


def test_change_to_the_template_for_tools_is_followed(folder, chats):
    (folder / "additional_chat_templates").mkdir()
    template = shutil.copy(folder / "chat_template.jinja", folder / "additional_chat_templates/tool_use.jinja")
    assert "Tools:" in text_of(folder, chats)
    edit_unnoticed(template, "Tools:", "Means:")
    assert "Means:" in text_of(folder, chats)


def test_damaged_store_is_rebuilt(chat_model, dataset, cache, monkeypatch):
    forbid_the_worker(monkeypatch)
    dataset = shutil.copy(dataset, cache.with_name("padded.jsonl"))
    with dataset.open("a") as file:
        file.write(" " * 2**22)  # Only a large file of ids is cached.
    expected = product.preview(chat_model, dataset)
    [store] = (cache / "tokens").iterdir()
    whole = store.read_bytes()
    places = [0, len(whole) // 2, len(whole) - 120, len(whole) - 64]  # Tokens, the table of rows and the trailer.
    for damaged in [whole[:-9], *(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in places)]:
        store.write_bytes(damaged)
        assert product.preview(chat_model, dataset) == expected
        assert store.read_bytes()[:-8] == whole[:-8]  # The stamp may differ.


def test_cache_is_private_and_loses_the_drafts_of_killed_runs(chat_model, chats, cache):
    (cache / "tokens").mkdir(parents=True)
    (cache / "tokens").chmod(0o755)
    product.run("prepare --model", chat_model, "--dataset", chats)
    [store] = (cache / "tokens").iterdir()
    assert [path.stat().st_mode & 0o777 for path in (store.parent, store)] == [0o700, 0o600]

    (drafts := store.with_suffix(".tokens.drafts")).mkdir()
    for name in ("killed", "running"):
        (drafts / name).touch()
    os.utime(drafts / "killed", (0, 0))
    store.unlink()
    product.run("prepare --model", chat_model, "--dataset", chats)
    assert [draft.name for draft in drafts.iterdir()] == ["running"]


def test_another_version_of_gloam_tokenizes_again(tmp_path, chat_model, chats, monkeypatch):
    prepare = ["prepare --model", chat_model, "--dataset", chats]
    product.run(*prepare)
    version = product.run("--version").split()[1].encode()
    program, copy = Path(shutil.which(product.command()[0])).read_bytes(), tmp_path / "gloam"
    monkeypatch.setenv("GLOAM", str(copy))
    for its_version, again in [(version, False), (b"9" * len(version), True)]:
        copy.write_bytes(program.replace(b"\0" + version + b"\0", b"\0" + its_version + b"\0"))
        copy.chmod(0o755)
        assert ("Tokenizing" in product.messages(*prepare)) == again
