"""Turns a row into samples: what all objectives share in that, and how `sft` does it."""

import abc
import functools
from pathlib import Path

from gloam_worker.conversation import Conversation
from gloam_worker.errors import SetupError, WorkerError
from gloam_worker.labels import EMPTY_ANSWER, Labeler, Sample, load_labeler
from gloam_worker.layouts import Completion, Document, Layouts, Tokens
from gloam_worker.manner import Manner
from gloam_worker.notes import Note, Notes
from gloam_worker.options import Options
from gloam_worker.tokenizer import load_tokenizer
from gloam_worker.weights import weighted_sample


class Encoder(abc.ABC):
    """Loads the tokenizer and the template only when a row needs them, as a model may have neither."""

    def __init__(self, model: Path, options: Options, *, with_manners: bool) -> None:
        self._model = model
        self._options = options
        self._with_manners = with_manners

    @property
    @abc.abstractmethod
    def layouts(self) -> Layouts: ...

    @abc.abstractmethod
    def samples(self, row: object, notes: Notes) -> list[Sample]: ...

    @functools.cached_property
    def _labeler(self) -> Labeler:
        return load_labeler(self._model, self._options)

    def _with_manner(self, sample: Sample, manner: Manner) -> Sample:
        return sample | {"manner": vars(manner)} if self._with_manners else sample

    def _encode_completion(self, example: Completion) -> Sample:
        ids, start = load_tokenizer(self._model).encode_completion(example.prompt, example.completion)
        return self._closed(ids, start, example.weight)

    def _closed(self, ids: list[int], start: int, weight: float) -> Sample:
        """A plain text with its end token, which carries loss from token number `start` on."""
        tokenizer = load_tokenizer(self._model)
        if not tokenizer.end_ids:
            raise SetupError(f"{self._model} has no end token to close a text with; set eos_token_id in config.json")
        ids = ids if tokenizer.is_ended(ids) else [*ids, tokenizer.end_ids[0]]
        return weighted_sample(ids, ids, [0.0] * start + [weight] * (len(ids) - start))


class SftEncoder(Encoder):
    """One sample for each row, or one for each round of a conversation that is split."""

    @functools.cached_property
    def layouts(self) -> Layouts:
        return Layouts(self._options.columns, self._options.system)

    def samples(self, row: object, notes: Notes) -> list[Sample]:
        match example := self.layouts.read(row, notes):
            case Conversation():
                samples = self._labeler.samples(example, notes)
                notes.add_manner(manner := Manner.of(example))
                return [self._with_manner(sample, manner) for sample in samples]
            case Document(text, weight):
                return [self._closed(load_tokenizer(self._model).encode_text(text), 0, weight)]
            case Completion(_, completion, weight):
                if weight and not completion:
                    raise WorkerError(f"completion: {EMPTY_ANSWER}")
                notes.add(Note.PLAIN_COMPLETIONS)
                return [self._encode_completion(example)]
            case Tokens(fields):
                return [fields]
