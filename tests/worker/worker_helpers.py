"""What the worker's tests share: conversations, templates, and ways to ask the worker."""

import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from gloam_worker import protocol

REPO = Path(__file__).parents[2]
TINY_GLM = REPO / "examples/tiny-glm"
CONVERSATIONS = REPO / "examples/conversations.jsonl"
PUBLISHED_TEMPLATES = REPO.parent / "shared/published/templates"

TOOLS = [{"type": "function", "function": {"name": "sunset", "description": "日没 <time>", "parameters": {}}}]


def system(content):
    return {"role": "system", "content": content}


def user(content, **more):
    return {"role": "user", "content": content, **more}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def tool(content, **more):
    return {"role": "tool", "content": content, **more}


def call(arguments):
    return {"type": "function", "function": {"name": "sunset", "arguments": arguments}}


def chat(*messages, **more):
    return {"messages": list(messages), **more}


def own_template(name):
    return (Path(__file__).parent / "templates" / f"{name}.jinja").read_text(encoding="utf-8")


def published_template(name):
    if not PUBLISHED_TEMPLATES.is_dir():
        pytest.skip(f"the published chat templates are not in {PUBLISHED_TEMPLATES}")
    return (PUBLISHED_TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8")


class Answer:
    """The replies to one request, which must keep to the protocol's order."""

    def __init__(self, replies):
        *streamed, last = replies
        assert all(list(reply) in (["row"], ["note"]) for reply in streamed)
        assert list(last) in (["result"], ["error"])
        self.rows = [reply["row"] for reply in streamed if "row" in reply]
        self.notes = [reply["note"] for reply in streamed if "note" in reply]
        self._last = last

    @property
    def result(self):
        assert "result" in self._last, self._last["error"]
        return self._last["result"]

    @property
    def error(self):
        assert "error" in self._last, "the request succeeded"
        return self._last["error"]


def ask(**request):
    return Answer(protocol.answer(json.dumps(request).encode()))


class Model:
    """A model folder, as seen through the worker."""

    def __init__(self, folder, dataset):
        self.folder = folder
        self.dataset = dataset

    def tokenize(self, *rows, **options):
        return self.tokenize_bytes("".join(json.dumps(row) + "\n" for row in rows).encode(), **options)

    def tokenize_bytes(self, data, name=None, **options):
        file = self.dataset.with_name(name) if name else self.dataset
        file.write_bytes(data)
        return self.tokenize_file(file, **options)

    def tokenize_file(self, file, reasoning="template", **options):
        flags = {"earlier-reasoning": reasoning} | {name.replace("_", "-"): value for name, value in options.items()}
        return ask(op="tokenize", model=str(self.folder), dataset=str(file), options=flags, processes=1)

    def prompt(self, text, *, system=None, chat=True, thinking=None):
        return ask(op="prompt", model=str(self.folder), text=text, system=system, chat=chat, thinking=thinking)

    def decode(self, ids):
        return ask(op="decode", model=str(self.folder), ids=[ids]).result["texts"][0]

    def preview(self, *rows, **options):
        """Each sample's text, with the tokens that carry loss in ⟦brackets⟧."""
        answer = self.tokenize(*rows, **options)
        assert answer.result
        return [self._bracket(row["input_ids"], row["labels"]) for row in answer.rows]

    def _bracket(self, ids, labels):
        assert all(label in (token, -100) for token, label in zip(ids, labels, strict=True))
        text = ""
        for has_loss, run in itertools.groupby(zip(ids, labels, strict=True), key=lambda pair: pair[1] != -100):
            decoded = self.decode([token for token, _ in run])
            text += f"⟦{decoded}⟧" if has_loss else decoded
        return text


def start_worker(*python_options, **environment):
    """A real worker process, which has no way to reach the real hub or the user's cache settings."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "TRANSFORMERS_"))}
    defaults = {"PYTHONPATH": str(REPO / "python"), "HF_HUB_OFFLINE": "1", "no_proxy": "127.0.0.1"}
    return subprocess.Popen(
        [sys.executable, *python_options, "-m", "gloam_worker"],
        env=inherited | defaults | environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )


def ask_process(worker, **request):
    worker.stdin.write(json.dumps(request).encode() + b"\n")
    worker.stdin.flush()
    replies = []
    while not replies or not replies[-1].keys() & {"result", "error"}:
        replies.append(json.loads(worker.stdout.readline()))
    return Answer(replies)
