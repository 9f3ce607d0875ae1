"""Folders, globs, mixtures, windows and limits."""

import collections
import gzip
import json
import time

import pytest

import product
import tiny
from files import edit_unnoticed


def write_rows(file, first_ids):
    file.parent.mkdir(parents=True, exist_ok=True)
    return tiny.write_dataset([{"input_ids": [first, 6, 7]} for first in first_ids], file)


def first_ids(model, source, *options):
    return [sample["input_ids"][0] for sample in product.preview(model, source, *options)]


def test_folder_gives_its_data_files_by_name_and_names_the_others(tmp_path, llama):
    write_rows(tmp_path / "d/b.jsonl", [3])
    write_rows(tmp_path / "d/a/z.jsonl", [1, 2])
    write_rows(tmp_path / "d/.git/x.json", [9])
    (tmp_path / "d/c.json.gz").write_bytes(gzip.compress(b'[{"Input IDs": [4, 6]}]'))
    (tmp_path / "d/README.md").write_text("Mine.")
    result = product.attempt("preview --json --model", llama, "--dataset", tmp_path / "d")
    assert [json.loads(line)["input_ids"][0] for line in result.stdout.splitlines()] == [1, 2, 3, 4]
    assert "is a/z.jsonl, b.jsonl, c.json.gz. Left out: README.md." in result.stderr


def test_folder_gives_one_split_and_a_glob_may_not_mix_them(tmp_path, llama):
    for name, ids in {"train-0": [1], "train-1": [2], "test-0": [3]}.items():
        write_rows(tmp_path / f"d/{name}.jsonl", ids)
    assert first_ids(llama, tmp_path / "d") == first_ids(llama, tmp_path / "d/train-*") == [1, 2]
    assert first_ids(llama, tmp_path / "d:test") == [3]
    assert "would mix held-out data" in product.error("preview --model", llama, "--dataset", tmp_path / "d/*.jsonl")
    assert "matches no file" in product.error("preview --model", llama, "--dataset", tmp_path / "d/dev-*")


def test_tilde_is_the_home_folder_in_a_recipe_and_after_an_equals_sign(tmp_path, llama, monkeypatch):
    write_rows(tmp_path / "home/d.jsonl", [1])
    (tmp_path / "recipe.yaml").write_text("output-dir: ~/run\neval-dataset: own=~/d.jsonl\nmax-steps: 1\n")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    product.run("train recipe.yaml --dataset=~/*.jsonl --model", llama)
    assert (tmp_path / "home/run/final").is_dir()
    assert not (tmp_path / "~").exists()
    assert "nobody's home" in product.error("train recipe.yaml --output-dir=~no-such-user/run", status=2)


@pytest.mark.parametrize("word", ["no", "No", "Off", "yes", "None"])
def test_word_that_may_be_a_truth_value_is_refused_unless_it_is_quoted(tmp_path, word):
    (tmp_path / "recipe.yaml").write_text(f"template-args:\n  mood: {word}\n")
    assert f"recipe.yaml:2: mood is {word}," in product.error("preview", tmp_path / "recipe.yaml", status=2)
    assert f"mood is {word}," in product.error(f"preview --template-args mood={word}", status=2)
    (tmp_path / "recipe.yaml").write_text(f"template-args:\n  mood: '{word}'\n")
    for quoted in (tmp_path / "recipe.yaml", f'--template-args mood="{word}"'):
        assert "mood" not in product.error("preview", quoted, status=2)


def test_hub_id_that_is_not_cached_is_named(tmp_path, llama, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    assert "dusk/chats is neither" in product.error("preview --dataset dusk/chats:test --model", llama)


@pytest.mark.parametrize("shuffle", ["--shuffle", "--no-shuffle"])
def test_weights_give_each_dataset_its_share_and_each_sample_its_turn(tmp_path, llama, shuffle):
    """A sample is known by its length, which is all that a step of one sample reports."""
    lengths = {"small": [2, 3], "large": range(10, 20)}
    small, large = (
        tiny.write_dataset([{"input_ids": [5] * length} for length in each], tmp_path / f"{name}.jsonl")
        for name, each in lengths.items()
    )
    options = "--dataset-weights 2,1 --batch-size 1 --max-steps 60"
    seen = [
        step["tokens"] for step in product.train(llama, small, tmp_path / "out", "--dataset", large, options, shuffle)
    ]
    assert collections.Counter(seen) == dict.fromkeys(lengths["small"], 20) | dict.fromkeys(lengths["large"], 2)
    assert all(sum(length < 10 for length in seen[start : start + 12]) == 8 for start in range(0, 60, 12))


@pytest.mark.parametrize("weights", ["1,1", "0", "most"])
def test_wrong_dataset_weights_are_refused(tmp_path, llama, dataset, weights):
    training = product.training(llama, dataset, tmp_path / "out", "--dataset-weights", weights)
    assert "--dataset-weights" in product.error(*training, status=2)


@pytest.mark.parametrize("length", [10, 11, 19, 20, 45])
def test_windows_are_full_and_predict_every_token_once(tmp_path, llama, length):
    ids = list(range(1, length + 1))
    answer = {"input_ids": [5] * 12, "labels": [-100] * 6 + [5] * 6}
    dataset = tiny.write_dataset([{"input_ids": ids}, answer], tmp_path / "d.jsonl")
    *windows, cut = product.preview(llama, dataset, "--max-length 10 --text-windows --overlong truncate")
    assert [label for window in windows for label in window["labels"][1:]] == ids[1:]
    assert all(len(window["input_ids"]) == 10 for window in windows[:-1])
    assert cut["labels"] == answer["labels"][:10]


def test_prepare_fills_the_cache_from_a_recipe_and_reports_lengths(tmp_path, chat_model, monkeypatch):
    (tmp_path / "d.csv").write_text("Frage;Antwort\n" + "".join(f"Q;{'?' * 9 * n}\n" for n in (1, 2, 7)))
    (tmp_path / "recipe.yaml").write_bytes(
        f"Model: {chat_model}\r\ndataset: {tmp_path / 'd.csv'}\r\nOverlong: Error\r\nlearning_rate: 0.1\r\n"
        "columns:\r\n  Frage: instruction\r\n  Antwort: output\r\n".encode("utf-16")
    )
    facts = product.report("prepare", tmp_path / "recipe.yaml")
    monkeypatch.setenv("GLOAM_PYTHON", "false")
    samples = product.preview(chat_model, tmp_path / "d.csv", "--columns Frage=instruction,Antwort=output")
    least, median, most = lengths = [len(sample["input_ids"]) for sample in samples]
    assert facts["tokens"] == dict(total=sum(lengths), min=least, median=median, p90=most, p99=most, max=most)
    assert facts["labelled_tokens"]["total"] == sum(label != -100 for sample in samples for label in sample["labels"])


def test_edit_of_a_settled_file_that_keeps_its_size_and_time_is_followed(tmp_path, chat_model):
    dataset = tiny.write_dataset([{"text": "dusk"}], tmp_path / "d.jsonl")
    before = product.preview(chat_model, dataset)
    time.sleep(3.1)  # After this wait, its times vouch for its content.
    assert product.preview(chat_model, dataset) == before
    edit_unnoticed(dataset, "dusk", "dark")
    assert product.preview(chat_model, dataset) != before


def test_template_file_and_its_arguments_are_followed(tmp_path, chat_model):
    dataset = tiny.write_dataset([{"query": "Q", "response": "A"}], tmp_path / "d.jsonl")
    template = tmp_path / "own.jinja"
    for opening, mood in [("One", "true"), ("Two", "true"), ("Two", "calm")]:
        template.write_text(
            opening + "{{ mood }}{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% endfor %}"
            "{{ '<|assistant|>' if add_generation_prompt }}"
        )
        options = ["--chat-template", template, f"--template-args mood={mood}"]
        shown = product.run("preview --model", chat_model, "--dataset", dataset, *options)
        assert f"\n{opening}{mood.replace('true', 'True')}<|user|>Q<|assistant|>⟦A<|user|>⟧\n" in shown


def test_row_of_ids_past_the_limit_is_refused(tmp_path, llama):
    dataset = write_rows(tmp_path / "d.jsonl", [5])
    dataset.write_text(dataset.read_text() + json.dumps({"input_ids": [5] * 2**23}))
    assert "d.jsonl:2: the row has more than 16,777,216" in product.error("eval --model", llama, "--dataset", dataset)


@pytest.mark.parametrize("key", ["num_hidden_layers", "n_routed_experts", "hidden_size"])
def test_config_dimension_past_the_limit_is_refused(tmp_path, glm, dataset, key):
    model = tiny.write_variant(glm, tmp_path / "model", **{key: 2**25 if key == "hidden_size" else 5000})
    assert f"{key} is " in product.error("eval --model", model, "--dataset", dataset)


def test_layers_and_experts_that_are_too_many_together_are_refused(tmp_path, glm):
    model = tiny.write_variant(glm, tmp_path / "model", num_hidden_layers=1024, n_routed_experts=2048)
    assert "more than 131,072" in product.error("plan --model", model)


def test_a_folder_gives_its_validation_split_to_evaluate_on(tmp_path, llama):
    (folder := tmp_path / "set").mkdir()
    for name, length in {"train": 9, "validation": 5, "test": 7}.items():
        tiny.write_dataset([{"input_ids": [5] * length}], folder / f"{name}.jsonl")
    facts = product.report("prepare --model", llama, "--dataset", folder, "--eval-dataset", f"dev={folder}")
    assert (facts["tokens"]["total"], facts["eval_sets"]["dev"]["tokens"]["total"]) == (9, 5)


def test_a_folder_with_only_the_training_split_gives_nothing_to_evaluate_on(tmp_path, llama):
    (folder := tmp_path / "set").mkdir()
    tiny.write_dataset([{"input_ids": [5] * 9}], folder / "train.jsonl")
    assert "validation" in product.error("prepare --model", llama, "--dataset", folder, "--eval-dataset", folder)
