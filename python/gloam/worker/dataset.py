"""Streams a JSON Lines dataset as rows of tokens."""

import codecs
import collections
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gloam.worker import replies, strict_json
from gloam.worker.conversation import parse_conversation
from gloam.worker.errors import WorkerError, located
from gloam.worker.labels import Labeler, ReasoningPolicy
from gloam.worker.replies import Replies, counted
from gloam.worker.tokenizer import load_tokenizer

_KINDS = ("messages", "text", "input_ids")
_KIND_OF_COMPANION = {"tools": "messages", "labels": "input_ids"}
# These tie a result to its call. A template that has no use for them loses nothing.
_TOOL_RESULT_KEYS = {"tool_call_id", "name", "id"}
_KEYS_IN_A_NOTE = 8


def tokenize(path: str, model: Path, policy: ReasoningPolicy) -> Replies:
    encoder = _RowEncoder(model, policy)
    for number, line in _numbered_lines(path):
        with located(f"{path}:{number}"):
            for fields in encoder.encode(strict_json.parse(line)):
                yield replies.row(number, **fields)
    for text in encoder.notes():
        yield replies.note(f"{path}: {text}")
    yield replies.result()


def _numbered_lines(path: str) -> Iterator[tuple[int, bytes]]:
    """The lines that are not blank. They are read as bytes, so that only a line feed ends one."""
    try:
        with Path(path).open("rb") as file:
            for number, raw in enumerate(file, start=1):
                if line := (raw.removeprefix(codecs.BOM_UTF8) if number == 1 else raw).rstrip():
                    yield number, line
    except OSError as error:
        raise WorkerError(f"cannot read the dataset {path}: {error.strerror}") from error


class _RowEncoder:
    """Loads the tokenizer and the template only when a row needs them, as a model may have neither."""

    def __init__(self, model: Path, policy: ReasoningPolicy) -> None:
        self._model = model
        self._policy = policy
        self._labeler: Labeler | None = None
        self._unknown_row_keys: collections.Counter[str] = collections.Counter()
        self._unknown_message_keys: collections.Counter[str] = collections.Counter()

    def encode(self, row: object) -> Iterator[dict[str, Any]]:
        if not isinstance(row, dict):
            raise WorkerError("a row must be one JSON object on one line")
        fields = strict_json.without_nulls(row)
        kind = _kind_of(fields)
        self._unknown_row_keys.update(key for key in fields if key != kind and key not in _KIND_OF_COMPANION)
        if kind == "messages":
            yield from self._encode_conversation(fields["messages"], fields.get("tools", []))
        elif kind == "text":
            ids = self._encode_text(fields["text"])
            yield {"input_ids": ids, "labels": ids}
        else:
            yield {key: fields[key] for key in ("input_ids", "labels") if key in fields}

    def notes(self) -> Iterator[str]:
        if self._labeler:
            yield from self._labeler.notes()
        if self._unknown_row_keys:
            yield f"ignored unknown keys: {_tally(self._unknown_row_keys, 'row')}"
        if self._unknown_message_keys:
            tally = _tally(self._unknown_message_keys, "message")
            yield f"passed unknown message keys to the chat template, which may ignore them: {tally}"

    def _encode_conversation(self, messages: object, tools: object) -> Iterator[dict[str, Any]]:
        conversation = parse_conversation(messages, tools)
        for message in conversation.messages:
            known = _TOOL_RESULT_KEYS if message.role == "tool" else ()
            self._unknown_message_keys.update(key for key in message.extras if key not in known)
        self._labeler = self._labeler or Labeler(load_tokenizer(self._model), self._policy)
        for sample in self._labeler.samples(conversation):
            yield {"input_ids": sample.input_ids, "labels": sample.labels}

    def _encode_text(self, text: object) -> list[int]:
        if not isinstance(text, str) or not text:
            raise WorkerError('"text" must be a string that is not empty')
        tokenizer = load_tokenizer(self._model)
        if not tokenizer.end_ids:
            raise WorkerError(f"{self._model} has no end token to close a text with; set eos_token_id in config.json")
        ids, end = tokenizer.encode_text(text), tokenizer.end_ids[0]
        return ids if ids[-1:] == [end] else [*ids, end]


def _kind_of(row: dict[str, Any]) -> str:
    kinds = [kind for kind in _KINDS if kind in row]
    if len(kinds) != 1:
        found = ", ".join(f'"{key}"' for key in kinds or row) or "no keys"
        raise WorkerError(f'a row needs exactly one of "messages", "text" and "input_ids", but this has {found}')
    for companion, kind in _KIND_OF_COMPANION.items():
        if companion in row and kind not in row:
            raise WorkerError(f'"{companion}" goes with "{kind}", and would be ignored beside "{kinds[0]}"')
    return kinds[0]


def _tally(keys: collections.Counter[str], unit: str) -> str:
    listed = ", ".join(f'"{key}" ({counted(count, unit)})' for key, count in keys.most_common(_KEYS_IN_A_NOTE))
    return listed if len(keys) <= _KEYS_IN_A_NOTE else f"{listed} and {len(keys) - _KEYS_IN_A_NOTE:,} more"
