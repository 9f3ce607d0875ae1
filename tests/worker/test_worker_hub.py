"""Resolving hub ids, against a cache and a stand-in for the hub that the tests build themselves."""

import hashlib
import http.server
import json
import socket
import threading
from pathlib import Path

import pytest

from worker_helpers import ask, ask_process, start_worker

COMMIT = "0123456789" * 4
SHARDS = ["model-1.safetensors", "model-2.safetensors"]
TOKENIZER = dict.fromkeys(["config.json", "tokenizer.json", "additional_chat_templates/tool_use.jinja"], "{}")
CARRIED = dict.fromkeys(["preprocessor_config.json", "tiktoken.model", "a.tiktoken", "vocab.txt", "custom.py"], "more")
TEXT_FILES = TOKENIZER | CARRIED
INDEX = {"model.safetensors.index.json": json.dumps({"weight_map": dict(zip("ab", SHARDS, strict=True))})}
WEIGHTS = INDEX | dict.fromkeys(SHARDS, "weights")
ADAPTER = dict.fromkeys(["adapter_config.json", "adapter_model.safetensors"], "adapter")
CLUTTER = dict.fromkeys(["README.md", "tools/run.py", "pytorch_model.bin", "fp8/model.safetensors"], "clutter")
REPOS = {
    "model": TEXT_FILES | WEIGHTS | CLUTTER,
    "adapter": ADAPTER | TEXT_FILES | CLUTTER,
    "gated": TEXT_FILES | WEIGHTS,
    "pickled": TEXT_FILES | CLUTTER,
}


class Hub(http.server.BaseHTTPRequestHandler):
    """Serves `REPOS` under `org/`."""

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        body = self._body(self.path.partition("?")[0].strip("/").split("/"))
        refusal = "GatedRepo" if "/gated/resolve/" in self.path else None if body else "RepoNotFound"
        self.send_response(401 if refusal else 200)
        if refusal:
            self.send_header("X-Error-Code", refusal)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def _body(self, path):
        match path:
            case ["api", "models", "org", repo, "tree", _]:
                listing = [
                    {"type": "file", "path": name, "size": len(text), "oid": hashlib.sha1(text.encode()).hexdigest()}
                    for name, text in REPOS[repo].items()
                ]
                return json.dumps(listing).encode()
            case ["api", "models", "org", repo, *_] if repo in REPOS:
                siblings = [{"rfilename": name, "size": len(text)} for name, text in REPOS[repo].items()]
                return json.dumps({"id": f"org/{repo}", "sha": COMMIT, "siblings": siblings}).encode()
            case ["org", repo, "resolve", _, *name]:
                return REPOS[repo]["/".join(name)].encode()
        return b""

    def log_message(self, *_):
        pass


@pytest.fixture
def online_worker(tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01]).start()
        with start_online_worker(tmp_path, hub.server_port) as worker:
            yield worker
        hub.shutdown()


def start_online_worker(home, port, **more):
    return start_worker(HF_HOME=str(home), HF_HUB_OFFLINE="0", HF_ENDPOINT=f"http://127.0.0.1:{port}", **more)


def add_to_cache(home, repo, files):
    root = home / "hub" / f"models--org--{repo}"
    contents = {"refs/main": COMMIT} | {f"snapshots/{COMMIT}/{name}": text for name, text in files.items()}
    for name, text in contents.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return str(root / "snapshots" / COMMIT)


def resolve(worker, repo, kind="model", weights=True):
    return ask_process(worker, op="resolve", id=f"org/{repo}", kind=kind, weights=weights)


def files_of(answer):
    folder = Path(answer.result["folder"])
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def test_only_the_needed_files_are_downloaded(online_worker):
    assert files_of(resolve(online_worker, "model", weights=False)) == TEXT_FILES
    with_weights = resolve(online_worker, "model")
    assert files_of(with_weights) == TEXT_FILES | WEIGHTS
    assert with_weights.notes[0].startswith("downloading 3 files of org/model")
    assert resolve(online_worker, "model").notes == []
    assert files_of(resolve(online_worker, "adapter", kind="adapter")) == ADAPTER | TEXT_FILES
    assert online_worker.communicate() == (b"", b"")


def test_shards_are_downloaded_only_when_named(online_worker):
    def with_shards(shards):
        request = dict(op="resolve", id="org/model", kind="model", weights=True, shards=shards)
        return ask_process(online_worker, **request)

    assert files_of(with_shards([])) == TEXT_FILES | INDEX
    assert files_of(with_shards(SHARDS[1:])) == TEXT_FILES | INDEX | {SHARDS[1]: "weights"}
    assert "model-3.safetensors" in with_shards(["model-3.safetensors"]).error


def test_what_the_hub_cannot_supply(online_worker):
    assert "check the name" in resolve(online_worker, "absent").error
    assert "is gated. Ask for access" in resolve(online_worker, "gated").error
    assert "safetensors" in resolve(online_worker, "pickled").error
    assert "has no adapter_config.json" in resolve(online_worker, "model", kind="adapter").error


def test_offline(tmp_path):
    whole = add_to_cache(tmp_path, "whole", TEXT_FILES | WEIGHTS)
    partial = add_to_cache(tmp_path, "partial", TEXT_FILES | INDEX | {SHARDS[0]: "weights"})
    adapter = add_to_cache(tmp_path, "adapter", ADAPTER)
    with start_worker(HF_HOME=str(tmp_path)) as worker:
        assert resolve(worker, "whole").result == {"folder": whole}
        assert resolve(worker, "adapter", kind="adapter").result == {"folder": adapter}
        assert resolve(worker, "partial", weights=False).result == {"folder": partial}
        assert f"lacks {SHARDS[1]}" in resolve(worker, "partial").error
        assert "neither a folder nor in the hub's cache" in resolve(worker, "absent").error


def test_offline_a_copy_must_have_its_tokenizer_and_says_what_else_it_lacks(tmp_path, online_worker):
    folder = Path(resolve(online_worker, "model").result["folder"])
    with start_worker(HF_HOME=str(tmp_path)) as offline:
        (folder / "custom.py").unlink()
        assert "lacks custom.py" in resolve(offline, "model").notes[0]
        (folder / "tokenizer.json").unlink()
        assert "lacks tokenizer.json, and HF_HUB_OFFLINE is set" in resolve(offline, "model").error


@pytest.mark.parametrize("fault", ["refuses", "never answers"])
def test_the_cache_stands_in_for_a_hub_that_cannot_be_reached(tmp_path, fault):
    folder = add_to_cache(tmp_path, "model", TEXT_FILES | WEIGHTS)
    with socket.socket() as hub:
        hub.bind(("127.0.0.1", 0))
        if fault == "never answers":
            hub.listen()
        with start_online_worker(tmp_path, hub.getsockname()[1], HF_HUB_ETAG_TIMEOUT="1") as worker:
            assert resolve(worker, "model").result == {"folder": folder}
            assert "cannot be downloaded" in resolve(worker, "absent").error


def test_paths(tmp_path):
    assert ask(op="resolve", id=str(tmp_path), kind="model", weights=True).result == {"folder": str(tmp_path)}
    assert "neither a folder nor" in ask(op="resolve", id=str(tmp_path / "absent"), kind="model", weights=True).error
