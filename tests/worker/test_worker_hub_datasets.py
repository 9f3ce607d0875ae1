"""Datasets by their hub ids, against a stand-in for the hub."""

import hashlib
import http.server
import json
import threading
from pathlib import Path

import pytest

from test_worker_hub import COMMIT, Hub, start_online_worker
from worker_helpers import ask_process, start_worker

CARD = [
    {"config_name": "en", "data_files": [{"split": "train", "path": "en/a-*"}, {"split": "hard", "path": ["en/b-*"]}]},
    {"config_name": "de", "data_dir": "de"},
]
REPOS = {
    "carded": (CARD, ["en/a-0.parquet", "en/a-1.parquet", "en/b-0.parquet", "de/train.csv", "de/dev.csv"]),
    "named": (None, ["README.md", "dataset_infos.json", "data/train-0.jsonl.gz", "data/test-0.jsonl.gz"]),
    "single": (None, ["latest.json", "loader.py"]),
    "scripted": (None, ["scripted.py"]),
}


class DatasetHub(Hub):
    """Each file holds its own name."""

    def _body(self, path):
        match path:
            case ["api", "datasets", "org", repo, "tree", _]:
                oids = {name: hashlib.sha1(name.encode()).hexdigest() for name in REPOS[repo][1]}
                listing = [{"type": "file", "path": name, "size": len(name), "oid": oid} for name, oid in oids.items()]
                return json.dumps(listing).encode()
            case ["api", "datasets", "org", repo, *_] if repo in REPOS:
                configs, names = REPOS[repo]
                siblings = [{"rfilename": name, "size": len(name)} for name in names]
                card = {"cardData": {"configs": configs}} if configs else {}
                return json.dumps({"id": f"org/{repo}", "sha": COMMIT, "siblings": siblings, **card}).encode()
            case ["datasets", "org", _, "resolve", _, *name]:
                return "/".join(name).encode()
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


def resolve(worker, source):
    return ask_process(worker, op="resolve", id=f"org/{source}", kind="dataset")


@pytest.mark.parametrize(
    ("source", "names"),
    [
        ("carded:en/train", ["en/a-0.parquet", "en/a-1.parquet"]),
        ("carded:en/hard", ["en/b-0.parquet"]),
        ("carded:de/validation", ["de/dev.csv"]),
        ("named", ["data/train-0.jsonl.gz"]),
        ("named:test", ["data/test-0.jsonl.gz"]),
        ("single", ["latest.json"]),
    ],
)
def test_a_split_has_its_own_files(worker, source, names):
    assert [Path(file).read_text() for file in resolve(worker, source).result["files"]] == names


@pytest.mark.parametrize(
    ("source", "complaint"),
    [("carded", "en, de"), ("named:hard", "only train, test"), ("scripted", "no loading script"), ("absent", "name")],
)
def test_what_the_hub_cannot_supply(worker, source, complaint):
    assert complaint in resolve(worker, source).error


def test_offline_only_a_whole_split_counts(worker, home):
    result = resolve(worker, "carded:en/train").result
    with start_worker(HF_HOME=str(home)) as offline:
        assert resolve(offline, "carded:en/train").result == result
        Path(result["files"][1]).unlink()
        assert "HF_HUB_OFFLINE" in resolve(offline, "carded:en/train").error
