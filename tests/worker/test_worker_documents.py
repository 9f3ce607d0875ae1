"""Folders and globs of text or source files, each of which is one document."""

import gzip
import json
import os
from pathlib import Path

import pytest

from gloam_worker import documents
from gloam_worker.files import plain_text
from worker_helpers import ask, assistant, user

ROWS = '{"text": "dusk"}\n{"text": "dawn"}\n'
CODE = "\n\ndef dusk():\n\treturn 1  \n\n\n"
PNG = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"


def write(folder, contents):
    """`contents` may be just the names, with spaces between them."""
    if isinstance(contents, str):
        contents = {name: usual_content(name) for name in contents.split()}
    for name, content in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [str(folder / name) for name in contents]


def usual_content(name):
    if name.endswith(".json"):
        return '{\n  "name": "dusk"\n}\n'
    return ROWS if name.endswith((".jsonl", ".dat")) else CODE


def split_of(folder, contents, choice="", defaults=("train",)):
    write(folder, contents)
    names = sorted(str(file.relative_to(folder)) for file in folder.rglob("*") if not file.is_dir())
    return ask(op="split", source=str(folder), choice=choice, defaults=defaults, names=names)


def matches_of(folder, contents):
    return ask(op="unmixed", source="GLOB", files=write(folder, contents))


def as_rows(folder, names):
    return {"files": [str(folder / name) for name in names.split()]}


def as_documents(folder, names):
    return as_rows(folder, names) | {"documents": True}


def tokenize(model, paths, processes=1, **options):
    flags = {name.replace("_", "-"): value for name, value in options.items()}
    return ask(op="tokenize", model=str(model.folder), documents=paths, options=flags, processes=processes)


def texts_in(model, answer):
    assert answer.result
    assert all(row["labels"] == row["input_ids"] for row in answer.rows)
    return [model.decode(row["input_ids"][:-1]) for row in answer.rows]


@pytest.mark.parametrize(
    ("names", "taken"),
    [
        ("b.py a/z.RS README.md a.txt", "README.md a/z.RS a.txt b.py"),
        ("main.py requirements.txt", "main.py requirements.txt"),
        ("main.c CMakeLists.txt", "CMakeLists.txt main.c"),
        ("train.py test.py tests/a.py", "test.py tests/a.py train.py"),
        ("index.js package.json package-lock.json tsconfig.json", "index.js"),
    ],
)
def test_a_folder_of_source_files_is_documents(tmp_path, names, taken):
    assert split_of(tmp_path, names).result == as_documents(tmp_path, taken)


@pytest.mark.parametrize(
    ("names", "taken"),
    [
        ("train.jsonl a.py b.py c.sh package.json", "train.jsonl"),
        ("chats.jsonl a.py b.py", "chats.jsonl"),
        ("a.txt b.txt", "a.txt b.txt"),
        ("book.txt README.md LICENSE.md clean.py", "book.txt"),
        ("train.txt val.txt prepare.py", "train.txt"),
        ("data/train.txt a.py b.py c.py", "data/train.txt"),
        ("one.json two.json convert.py", "one.json two.json"),
    ],
)
def test_a_dataset_beside_scripts_stays_a_dataset(tmp_path, names, taken):
    assert split_of(tmp_path, names).result == as_rows(tmp_path, taken)


@pytest.mark.parametrize("rows", ['[{"Frage": "Q"}, {"Frage": "R"}]', '{"text": "dusk"}'])
def test_json_with_rows_among_code_is_the_dataset_and_the_other_reading_is_named(tmp_path, rows):
    answer = split_of(tmp_path, {"chats.json": rows, "a.py": CODE, "b.py": CODE})
    assert answer.result == as_rows(tmp_path, "chats.json")
    assert f"{tmp_path}:files" in answer.notes[-1]


def test_a_card_or_a_named_split_keeps_a_text_among_scripts(tmp_path):
    assert split_of(tmp_path, "book.txt a.py b.py", "train").result == as_rows(tmp_path, "book.txt")
    card = "---\nconfigs: [{config_name: default, data_files: book.txt}]\n---\n"
    assert split_of(tmp_path, {"README.md": card}).result == as_rows(tmp_path, "book.txt")


@pytest.mark.parametrize(
    "names",
    [
        "index.js package.json chats.jsonl",
        "a.js b.js locales/en.json",
        "a.py tests/case.jsonl",
        "train/a.md test/a.md",
        "Makefile",
    ],
)
def test_an_ambiguous_folder_is_refused_with_the_way_out(tmp_path, names):
    assert f"{tmp_path}:files" in split_of(tmp_path, names).error
    assert split_of(tmp_path, {}, "files").result == as_documents(tmp_path, " ".join(sorted(names.split())))


def test_documents_that_are_trained_on_are_not_evaluated_on(tmp_path):
    assert "--eval-share" in split_of(tmp_path, "a.md b.md", defaults=["validation", "test"]).error
    assert split_of(tmp_path, {}, defaults=["validation", "test", "train"]).result["documents"]


def test_very_many_txt_files_are_documents_and_keep_their_splits(tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "MOST_TXT_FILES", 2)
    titles, train = "a.txt night_train.txt test_cricket.txt", "train/a.txt train/b.txt train/c.txt"
    assert split_of(tmp_path / "a", titles).result == as_documents(tmp_path / "a", titles)
    assert split_of(tmp_path / "b", f"{train} test/a.txt").result == as_documents(tmp_path / "b", train)
    assert split_of(tmp_path / "b", {}, "test").result == as_rows(tmp_path / "b", "test/a.txt")
    assert split_of(tmp_path / "c", "a.txt b.txt c.txt train.jsonl").result == as_rows(tmp_path / "c", "train.jsonl")
    assert matches_of(tmp_path, train).result == as_documents(tmp_path, train)


def test_all_that_is_left_out_is_counted(tmp_path):
    os.mkfifo(tmp_path / "pipe.py")
    (tmp_path / "gone.py").symlink_to("nowhere")
    texts = {"a.py": CODE.encode("utf-16-le"), "b.md.gz": gzip.compress(b"Dusk"), "c.c": "é".encode("cp1252")}
    others = {"a.png": PNG, "a.pdf": "%PDF-1.7\n", "film.ts": b"G@\x11\x10\xff\xff", "e.py": "", "f.py": " \n"}
    answer = split_of(tmp_path, texts | others | {"Makefile": "all:\n"})
    assert answer.result == as_documents(tmp_path, " ".join(texts))
    for count in ("3 documents", "3 binary files", "2 empty files", "1 special file", "1 broken link", "(Makefile)"):
        assert count in " ".join(answer.notes)


@pytest.mark.parametrize("names", ["a.py", "README.md", "a.py test_a.py notes.txt LICENSE.txt Makefile"])
def test_matches_that_are_source_files_are_documents(tmp_path, names):
    assert matches_of(tmp_path, names).result == as_documents(tmp_path, names)


@pytest.mark.parametrize("contents", ["a.txt b.txt", "a.jsonl b.dat", "a.dat", {"notice": ROWS}, {"rows.js": ROWS}])
def test_matches_that_are_data_files_are_not(tmp_path, contents):
    assert matches_of(tmp_path, contents).result == {}


@pytest.mark.parametrize(
    ("contents", "complaint"),
    [
        ("a.py b.jsonl", "FOLDER:files"),
        ("a.py b.dat", "files of rows"),
        ("book.txt README.md", "README.md as data"),
        ("prepare.py train.txt val.txt", "held-out data"),
        ({"a.py": ""}, "has no text, only 1 empty file"),
    ],
)
def test_matches_that_do_not_belong_together_are_refused(tmp_path, contents, complaint):
    assert complaint in matches_of(tmp_path, contents).error


def test_each_document_keeps_its_text_whatever_that_looks_like(tmp_path, glm):
    texts = {"a.py": CODE, "b.txt": ROWS, "c.txt": "a\tb\n1\t2\n", "d.json": json.dumps([user("Q"), assistant("A")])}
    answer = tokenize(glm, write(tmp_path, texts | {"e.c": "a\r\nb\r\n".encode("utf-16")}))
    assert texts_in(glm, answer) == [*texts.values(), "a\nb\n"]
    assert [(row["line"], row["number"]) for row in answer.rows] == [(n, n) for n in range(1, 6)]


def test_the_parts_of_a_long_file_have_its_number_and_lose_nothing(tmp_path, glm, monkeypatch):
    monkeypatch.setattr(plain_text, "_PART", 40)
    answer = tokenize(glm, write(tmp_path, {"a.py": "a", "b.py": CODE * 5, "c.py": "c"}))
    first, *parts, last = texts_in(glm, answer)
    assert (first, "".join(parts), last) == ("a", CODE * 5, "c")
    assert [(row["line"], row["number"]) for row in answer.rows] == [(1, 1), *[(2, 2)] * len(parts), (3, 3)]
    assert len(parts) > 2 and f"in {len(parts) - 1} places" in answer.notes[0]


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (CODE.encode() * 9 + b"\xe9\n", ":55: the byte 0xe9 is not UTF-8"),
        (gzip.compress(CODE.encode())[:-9], " is cut short"),
        ("version https://git-lfs.github.com/spec/v1\n", " is a Git LFS pointer"),
        ("", " has no text"),
    ],
    ids=["legacy", "damaged", "pointer", "empty"],
)
def test_a_file_that_cannot_be_read_is_one_bad_row(tmp_path, glm, monkeypatch, content, complaint):
    monkeypatch.setattr(plain_text, "_PART", 40)
    paths = write(tmp_path, {"a.py": "a", "b.py": content, "c.py": "c"})
    assert tokenize(glm, paths).error.startswith(paths[1] + complaint)
    answer = tokenize(glm, paths, bad_rows="skip")
    assert [row["number"] for row in answer.rows] == [1, 3]
    assert answer.notes[0].startswith(f"skipped 1 bad row, the first at {paths[1]}{complaint}")


def test_processes_change_nothing(tmp_path, glm):
    paths = write(tmp_path, {"a.json": json.dumps([user("Q")]), "b.py": b"\xe9"}) * 560
    alone, shared = (tokenize(glm, paths, count, bad_rows="skip") for count in (1, 2))
    assert (shared.rows, shared.notes, len(shared.rows)) == (alone.rows, alone.notes, 560)


@pytest.mark.parametrize("objective", ["dpo", "kto", "grpo"])
def test_only_sft_takes_documents(tmp_path, glm, objective):
    error = tokenize(glm, write(tmp_path, "a.py"), objective=objective).error
    assert error.startswith(f"{Path(tmp_path, 'a.py')}: this objective needs")
    assert "suits --objective sft" in error


def test_max_rows_counts_files(glm, tmp_path):
    write(tmp_path, {"a.md": "Dusk.", "b.md": "Dawn."})
    paths = [str(tmp_path / name) for name in ("a.md", "b.md", "missing.md")]
    assert texts_in(glm, tokenize(glm, paths, max_rows=2)) == ["Dusk.", "Dawn."]
