"""Streams a data file as rows of tokens."""

import dataclasses
import functools
import importlib.metadata
import itertools
import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

from gloam_worker import files, pool, replies
from gloam_worker.conversation import Conversation
from gloam_worker.errors import SetupError, WorkerError
from gloam_worker.files.rows import Row
from gloam_worker.labels import EMPTY_ANSWER, Labeler
from gloam_worker.layouts import Completion, Document, Example, Layouts, Tokens
from gloam_worker.manner import Manner
from gloam_worker.notes import Note, Notes
from gloam_worker.options import BadRows, Options
from gloam_worker.prompt import stop_ids, thinking_arguments
from gloam_worker.replies import Replies, Reply
from gloam_worker.template import ChatTemplate, spell_message
from gloam_worker.token_fields import NO_LOSS
from gloam_worker.tokenizer import load_tokenizer

_LIBRARIES = ("transformers", "tokenizers", "jinja2")

Fields: TypeAlias = dict[str, Any]
NumberedRows: TypeAlias = Iterator[tuple[int, Row]]


def tokenize(path: str, model: Path, options: Options, processes: int) -> Replies:
    """Any number of samples for each row."""
    notes = yield from _convert_file(path, options, _Encoder(model, options).samples, processes)
    yield replies.result(libraries=_library_records(), manner=notes.manner and vars(notes.manner))


def prompts(
    path: str, model: Path, options: Options, thinking: bool | None, lots: list[int] | None, limit: int
) -> Replies:
    """For each row, the prompt for its last answer, and that answer. `lots` picks rows: see src/data/held_out.h."""
    tokenizer = load_tokenizer(model)
    if thinking is not None:
        switch = thinking_arguments(ChatTemplate.chosen(tokenizer, options), thinking)
        options = dataclasses.replace(options, template_args=options.template_args | switch)
    start, stride, below = lots or (0, 0, 1)

    def choose(rows: NumberedRows) -> NumberedRows:
        chosen = ((number, row) for number, row in rows if (start + number * stride) % 2**64 < below)
        return itertools.islice(chosen, min(limit, sys.maxsize))

    yield from _convert_file(path, options, _Encoder(model, options).prompt, 1, choose)
    yield replies.result(stop_ids=stop_ids(tokenizer, options))


def _convert_file(
    path: str,
    options: Options,
    convert: Callable[[Example, Notes], list[Fields]],
    processes: int,
    choose: Callable[[NumberedRows], NumberedRows] = iter,
) -> Generator[Reply, None, Notes]:
    layouts = Layouts(options.columns)

    def convert_rows(rows: Iterable[tuple[int, Row]]) -> tuple[list[Reply], Notes]:
        converted, notes = [], Notes()
        for number, (line, value) in rows:
            try:
                if isinstance(value, WorkerError):
                    raise value
                converted += [
                    replies.row(line, number, **fields) for fields in convert(layouts.read(value, notes), notes)
                ]
            except WorkerError as error:
                place = f"{line} (row {number})" if number > line else line  # An array may have no line breaks.
                if options.bad_rows is BadRows.ERROR or isinstance(error, SetupError):
                    raise WorkerError(f"{path}:{place}: {error}") from error
                notes.add(Note.BAD_ROWS, f"line {place}: {error}")
        return converted, notes

    all_notes = Notes()
    rows = choose(enumerate(files.read_rows(path, layouts.is_header, all_notes), start=1))
    for converted, notes in pool.in_order(convert_rows, rows, processes):
        yield from converted
        all_notes.merge(notes)
    yield from map(replies.note, all_notes.texts())
    return all_notes


def _library_records() -> list[str]:
    """Files whose paths hold the versions of the libraries. Cached tokens count only as long as these exist."""
    distributions = map(importlib.metadata.distribution, _LIBRARIES)
    folders = ((each.locate_file(""), f"{each.name.lower()}-{each.version}.dist-info") for each in distributions)
    return [str(record) for folder, name in folders if (record := Path(str(folder), name)).exists()]


class _Encoder:
    """Loads the tokenizer and the template only when a row needs them, as a model may have neither."""

    def __init__(self, model: Path, options: Options) -> None:
        self._model = model
        self._options = options

    def samples(self, example: Example, notes: Notes) -> list[Fields]:
        match example:
            case Conversation():
                samples = self._labeler.samples(example, notes)
                notes.add_manner(Manner.of(example))
                return [vars(sample) for sample in samples]
            case Document(text, taught):
                ids = self._closed(load_tokenizer(self._model).encode_text(text))
                return [{"input_ids": ids, "labels": ids if taught else [NO_LOSS] * len(ids)}]
            case Completion(prompt, completion, taught):
                if taught and not completion:
                    raise WorkerError(f"completion: {EMPTY_ANSWER}")
                notes.add(Note.PLAIN_COMPLETIONS)
                ids, start = load_tokenizer(self._model).encode_completion(prompt, completion)
                ids = self._closed(ids)
                start = start if taught else len(ids)
                return [{"input_ids": ids, "labels": [NO_LOSS] * start + ids[start:]}]
            case Tokens(fields):
                return [fields]

    def prompt(self, example: Example, notes: Notes) -> list[Fields]:
        match example:
            case Conversation(messages):
                last = example.answers()[-1]
                *context, reference = map(spell_message, messages[: last + 1])
                shown = {"messages": context, **({"tools": example.tools} if example.tools else {})}
                ids = self._labeler.prompt_for(example, last, notes)
                return [{"ids": ids, "context": shown, "reference": reference}]
            case Completion(prompt, completion):
                ids = load_tokenizer(self._model).encode_text(prompt)
                return [{"ids": ids, "context": {"prompt": prompt}, "reference": completion}]
            case _:
                raise WorkerError("the row has no answer to generate; use conversations, or prompts and completions")

    @functools.cached_property
    def _labeler(self) -> Labeler:
        try:
            return Labeler(load_tokenizer(self._model), self._options)
        except WorkerError as error:
            raise SetupError(str(error)) from error

    def _closed(self, ids: list[int]) -> list[int]:
        tokenizer = load_tokenizer(self._model)
        if not tokenizer.end_ids:
            raise SetupError(f"{self._model} has no end token to close a text with; set eos_token_id in config.json")
        return ids if tokenizer.is_ended(ids) else [*ids, tokenizer.end_ids[0]]
