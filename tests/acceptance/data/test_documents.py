"""A folder or a glob of text or source files, each of which is one document."""

import itertools
import re
import shutil

import pytest
import transformers

import product

pytestmark = pytest.mark.usefixtures("warm_worker")

TEXTS = {"README.md": "# Dusk\n", "lib/dusk.c": "int dusk;\n", "main.py": "\ndef dusk():\n\treturn 1  \n\n"}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOAM_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/tokens"


@pytest.fixture
def folder(tmp_path):
    return write(tmp_path / "code", TEXTS)


def write(folder, texts):
    for name, text in texts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def texts_of(model, source, *options) -> list[str]:
    """Without the end token of each."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    return [tokenizer.decode(sample["input_ids"][:-1]) for sample in product.preview(model, source, *options)]


def test_folder_gives_each_file_exactly_and_counts_what_it_leaves_out(chat_model, folder):
    write(folder, {"logo.png": "PNG\0\0\0", "lib/__init__.py": "", ".git/hook.sh": "true\n"})
    assert texts_of(chat_model, folder) == list(TEXTS.values())
    said = product.messages("prepare --model", chat_model, "--dataset", folder)
    assert "1 binary file (logo.png)" in said and "1 empty file (lib/__init__.py)" in said


def test_preview_names_the_file_of_each_sample(chat_model, folder):
    sources = [re.sub(r":1$", "", sample["source"]) for sample in product.preview(chat_model, folder)]
    assert sources == [str(folder / name) for name in TEXTS]


def test_glob_and_single_file_give_their_matches(chat_model, folder):
    assert texts_of(chat_model, folder / "*.{md,py}") == [TEXTS["README.md"], TEXTS["main.py"]]
    assert texts_of(chat_model, folder / "*.py") == texts_of(chat_model, folder / "main.py") == [TEXTS["main.py"]]
    write(folder, {"rows.jsonl": '{"text": "dusk"}\n'})
    assert "files of rows" in product.error("preview --model", chat_model, "--dataset", folder / "*.*")


def test_files_takes_every_text_file_of_a_folder_that_is_ambiguous(chat_model, folder):
    more = {"notes.txt": '{"text": "dusk"}\n', "settings.json": '{"name": "dusk"}\n'}
    write(folder, more)
    assert f"{folder}:files" in product.error("preview --model", chat_model, "--dataset", folder)
    assert texts_of(chat_model, folder.with_name("code:files")) == list((TEXTS | more).values())


def test_file_in_a_legacy_encoding_is_a_bad_row(chat_model, folder):
    (folder / "old.c").write_bytes("// café\n".encode("cp1252"))
    assert f"{folder / 'old.c'}:1: the byte" in product.error("preview --model", chat_model, "--dataset", folder)
    assert texts_of(chat_model, folder, "--bad-rows skip") == list(TEXTS.values())


def test_cache_is_one_store_that_follows_a_changed_an_added_and_a_removed_file(chat_model, folder, cache):
    def check(texts):
        assert "Tokenizing" in product.messages("prepare --model", chat_model, "--dataset", folder)
        assert "Tokenizing" not in product.messages("prepare --model", chat_model, "--dataset", folder)
        assert texts_of(chat_model, folder) == list(texts.values())
        assert len(list(cache.glob("*.tokens"))) == 1

    check(texts := dict(TEXTS))
    for change in ({"lib/dusk.c": "int dark;\n"}, {"new.rs": "fn dawn() {}\n"}):
        write(folder, change)
        check(texts := texts | change)
    shutil.rmtree(folder / "lib")
    del texts["lib/dusk.c"]
    check(texts)


def test_eval_share_holds_out_whole_files(tmp_path, chat_model):
    folder = write(tmp_path / "notes", {f"{n:02}.md": f"Note {n}. " + "Dusk falls. " * (9 + n) for n in range(12)})
    windows = {}
    for sample in product.preview(chat_model, folder, "--max-length 16"):
        windows.setdefault(sample["source"], []).append(len(sample["input_ids"]) - 1)
    assert len(windows) == 12 and all(len(each) > 1 for each in windows.values())

    options = ["--max-length 16 --text-windows --eval-share 0.3"]
    rest = [len(each) for each in product.logprobs(chat_model, folder, *options)]
    some_files = (files for count in range(2, 6) for files in itertools.combinations(windows.values(), count))
    assert any(list(itertools.chain(*files)) == rest for files in some_files)


def test_documents_that_are_trained_on_give_nothing_to_evaluate_on(chat_model, folder):
    assert "--eval-share" in product.error("prepare --model", chat_model, "--dataset", folder, "--eval-dataset", folder)


def test_another_objective_refuses_documents(chat_model, folder):
    error = product.error("prepare --objective dpo --model", chat_model, "--dataset", folder)
    assert f"{folder / 'README.md'}: " in error and "suits --objective sft" in error
