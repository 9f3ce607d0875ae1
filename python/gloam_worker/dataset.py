"""Streams a data file as rows of tokens."""

import functools
import importlib.metadata
from pathlib import Path

from gloam_worker import replies
from gloam_worker.conversation import Conversation
from gloam_worker.errors import SetupError, WorkerError
from gloam_worker.labels import EMPTY_ANSWER, Labeler, load_labeler
from gloam_worker.layouts import Completion, Document, Layouts, Tokens
from gloam_worker.manner import Manner
from gloam_worker.notes import Note, Notes
from gloam_worker.options import Options
from gloam_worker.replies import Replies
from gloam_worker.row_stream import Fields, Source, convert_rows
from gloam_worker.token_fields import NO_LOSS
from gloam_worker.tokenizer import load_tokenizer

_LIBRARIES = ("transformers", "tokenizers", "jinja2")


def tokenize(source: Source, model: Path, options: Options, processes: int) -> Replies:
    """Any number of samples for each row."""
    encoder = _Encoder(model, options, with_manners=isinstance(source.rows, list))
    notes = yield from convert_rows(source, encoder.layouts, options.bad_rows, encoder.samples, processes)
    yield replies.result(libraries=_library_records(), manner=notes.manner and vars(notes.manner))


def _library_records() -> list[str]:
    """Files whose paths hold the versions of the libraries. Cached tokens count only as long as these exist."""
    distributions = map(importlib.metadata.distribution, _LIBRARIES)
    folders = ((each.locate_file(""), f"{each.name.lower()}-{each.version}.dist-info") for each in distributions)
    return [str(record) for folder, name in folders if (record := Path(str(folder), name)).exists()]


class _Encoder:
    """Loads the tokenizer and the template only when a row needs them, as a model may have neither."""

    def __init__(self, model: Path, options: Options, *, with_manners: bool) -> None:
        self._model = model
        self._options = options
        self._with_manners = with_manners
        self.layouts = Layouts(options.columns)

    def samples(self, row: object, notes: Notes) -> list[Fields]:
        match example := self.layouts.read(row, notes):
            case Conversation():
                samples = self._labeler.samples(example, notes)
                notes.add_manner(manner := Manner.of(example))
                return [vars(sample) | ({"manner": vars(manner)} if self._with_manners else {}) for sample in samples]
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

    @functools.cached_property
    def _labeler(self) -> Labeler:
        return load_labeler(self._model, self._options)

    def _closed(self, ids: list[int]) -> list[int]:
        tokenizer = load_tokenizer(self._model)
        if not tokenizer.end_ids:
            raise SetupError(f"{self._model} has no end token to close a text with; set eos_token_id in config.json")
        return ids if tokenizer.is_ended(ids) else [*ids, tokenizer.end_ids[0]]
