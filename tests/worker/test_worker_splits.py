"""The splits of folders, and of datasets on a stand-in for the hub."""

import hashlib
import http.server
import json
import threading
from pathlib import Path

import datasets
import pytest

from test_worker_hub import COMMIT, Hub, start_online_worker
from worker_helpers import ask, ask_process, start_worker

CARD = [
    {"config_name": "en", "data_files": [{"split": "train", "path": "en/a-*"}, {"split": "hard", "path": ["en/b-*"]}]},
    {"config_name": "de", "data_dir": "de"},
]
SHARDED = [f"data/{split}-0000{n}-of-00002.parquet" for split in ("train_sft", "train_gen", "test") for n in (0, 1)]
LAYOUTS = {
    "carded": ["README.md", "en/a-0.parquet", "en/a-1.parquet", "en/b-0.parquet", "de/train.parquet", "de/dev.parquet"],
    "named": ["dataset_info.json", "data/train-0.jsonl.gz", "data/test-0.jsonl.gz", "extra.jsonl"],
    "single": ["latest.json", "loader.py", "README.txt"],
    "sharded": SHARDED,
    "folders": ["train/a.csv", "train/deep/b.csv", "val/a.csv", "__pycache__/train.csv"],
    "formats": ["train.jsonl", "train.csv", "train_2.jsonl"],
}
REPOS = LAYOUTS | {"scripted": ["scripted.py"]}


def content(name):
    return f"---\nconfigs: {json.dumps(CARD)}\n---\n" if name == "README.md" else name


def write(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content(name))
    return folder


def split_of(folder, choice="", defaults=("train",)):
    names = sorted(str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file())
    return ask(op="split", source=str(folder), choice=choice, defaults=defaults, names=names)


def names_in(answer):
    return [Path(file).read_text() for file in answer.result["files"]]


class DatasetHub(Hub):
    def _body(self, path):
        match path:
            case ["api", "datasets", "org", repo, "tree", _]:
                oids = {name: hashlib.sha1(content(name).encode()).hexdigest() for name in REPOS[repo]}
                files = [dict(type="file", path=name, size=len(content(name)), oid=oid) for name, oid in oids.items()]
                return json.dumps(files).encode()
            case ["api", "datasets", "org", repo, *_] if repo in REPOS:
                return json.dumps({"id": f"org/{repo}", "sha": COMMIT}).encode()
            case ["datasets", "org", _, "resolve", _, *name]:
                return content("/".join(name)).encode()
        return b""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.fixture(scope="module")
def worker(home):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), DatasetHub) as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01]).start()
        with start_online_worker(home, hub.server_port) as process:
            yield process
        hub.shutdown()


def fetch(worker, repo, choice=""):
    return ask_process(worker, op="split", source=f"org/{repo}", choice=choice, defaults=["train"])


@pytest.mark.parametrize(
    ("layout", "subset"), [("carded", "en"), ("carded", "de"), *((name, None) for name in LAYOUTS if name != "carded")]
)
def test_a_folder_and_a_repository_have_the_splits_that_datasets_gives(tmp_path, worker, layout, subset):
    folder = write(tmp_path / layout, LAYOUTS[layout])
    builder = datasets.load_dataset_builder(str(folder), subset, cache_dir=str(tmp_path / "cache"))
    assert builder.config.data_files
    for split, files in builder.config.data_files.items():
        expected, choice = sorted(Path(file).read_text() for file in files), f"{subset or ''}/{split}".lstrip("/")
        assert names_in(split_of(folder, choice)) == names_in(fetch(worker, layout, choice)) == expected


def test_the_files_read_and_left_out_are_listed(tmp_path):
    [note] = split_of(write(tmp_path, ["a.png", "test.csv", "train.csv"])).notes
    assert note == f"{tmp_path}: the split train is train.csv. Left out: test.csv, a.png."


@pytest.mark.parametrize(
    ("names", "complaint"),
    [
        (["trainset.jsonl", "testset.jsonl"], "held-out data (testset.jsonl) with trainset.jsonl"),
        (["Train.csv", "Test.csv"], "held-out data (Test.csv)"),
        (["chats.json", "chatsValData.json"], "held-out data (chatsValData.json)"),
        (["mytrain.json", "mytest.json"], "held-out data (mytest.json)"),
        (["train_test_split/train.csv", "train_test_split/test.csv"], "held-out data (train_test_split/test.csv)"),
        (["train_sft-00000-of-00001.parquet", "train_gen-00000-of-00001.parquet"], "mix the splits"),
        (["data.jsonl", "tests/a.jsonl"], "held-out data (tests/a.jsonl)"),
        (["data.jsonl", "evals.jsonl"], "held-out data (evals.jsonl)"),
        (["训练集.jsonl", "测试集.jsonl"], "held-out data (测试集.jsonl)"),
        (["train_sft.jsonl", "train_gen.jsonl"], "mix the splits"),
        (["train_sft/a.parquet", "train_gen/a.parquet"], "mix the splits"),
        (["data/train-00000-of-00001.parquet", "data/train-00000-of-00002-ab12.parquet"], "same rows"),
        (["train.jsonl", "train (1).jsonl"], "same rows"),
        (["chats.csv", "chats - Copy.csv"], "same rows"),
        (["book.txt", "MIT-LICENSE.txt"], "MIT-LICENSE.txt as data"),
        (["book.txt", "LICENSE.txt"], "LICENSE.txt as data"),
        (["data.jsonl", "a.txt", "b.txt"], "(a.txt, b.txt) beside files of rows (data.jsonl)"),
        (["data.jsonl", "data.jsonl.gz"], "same rows in data.jsonl, data.jsonl.gz"),
        (["data.json", "data.jsonl"], "same rows"),
        (["data.jsonl", "test.jsonl"], "only test (test.jsonl), and no split has data.jsonl"),
    ],
)
def test_files_that_do_not_belong_together_are_refused(tmp_path, names, complaint):
    assert complaint in split_of(write(tmp_path, names)).error


def test_words_that_only_resemble_a_split_mix_nothing(tmp_path):
    names = ["contest.csv", "devices.csv", "interval.csv", "latest.csv", "part (1).csv", "part (2).csv"]
    assert names_in(split_of(write(tmp_path / "test [1]", names))) == names


def test_the_first_default_that_exists_is_taken(tmp_path):
    folder = write(tmp_path, ["train.csv", "test.csv"])
    assert names_in(split_of(folder, defaults=["validation", "test", "train"])) == ["test.csv"]


def test_a_card_cannot_point_outside_its_dataset(tmp_path):
    folder = write(tmp_path, ["private.csv", "set/a.csv"]) / "set"
    (folder / "README.md").write_text("---\nconfigs: [{config_name: default, data_files: ../private.csv}]\n---\n")
    assert "only empty ones" in split_of(folder).error


def test_a_dataset_saved_to_disk_has_its_splits_without_the_leavings_of_map(tmp_path):
    rows = datasets.Dataset.from_list([{"text": "dusk"}])
    datasets.DatasetDict(train_sft=rows, train_gen=rows).save_to_disk(tmp_path)
    datasets.load_from_disk(tmp_path).map(dict)
    assert list(tmp_path.glob("train_sft/cache-*.arrow"))
    for answer in (split_of(tmp_path, "train_sft"), split_of(tmp_path / "train_sft")):
        assert answer.result["files"] == [str(tmp_path / "train_sft/data-00000-of-00001.arrow")]


@pytest.mark.parametrize(
    ("repo", "complaint"),
    [("carded", "en, de"), ("sharded", "train_sft (data/"), ("scripted", "no loading script"), ("absent", "name")],
)
def test_what_the_hub_cannot_supply(worker, repo, complaint):
    assert complaint in fetch(worker, repo).error


def test_offline_only_a_whole_split_counts(worker, home):
    result = fetch(worker, "carded", "en/train").result
    with start_worker(HF_HOME=str(home)) as offline:
        assert fetch(offline, "carded", "en/train").result == result
        Path(result["files"][1]).unlink()
        assert "lacks en/a-1.parquet, and HF_HUB_OFFLINE" in fetch(offline, "carded", "en/train").error
