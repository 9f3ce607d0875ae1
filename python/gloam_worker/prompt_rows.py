"""Streams rows as prompts, each with what its answer is printed beside."""

import dataclasses
import functools
import itertools
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gloam_worker import replies, strict_json
from gloam_worker.conversation import Conversation
from gloam_worker.errors import WorkerError
from gloam_worker.habits import options_as_taught
from gloam_worker.labels import Labeler, load_labeler
from gloam_worker.layouts import Tokens, start_of_row
from gloam_worker.manner import Manner
from gloam_worker.notes import Notes
from gloam_worker.options import Options
from gloam_worker.prompt import encode_plain, stop_ids, thinking_arguments
from gloam_worker.prompt_layouts import PlainPrompt, PromptLayouts
from gloam_worker.replies import Replies
from gloam_worker.row_stream import Fields, NumberedRows, Source, convert_rows
from gloam_worker.template import ChatTemplate, spell_message
from gloam_worker.token_fields import checked_ids
from gloam_worker.tokenizer import load_tokenizer

# What src/cli/commands/generate.cpp prints. A column of such a name gets `row_` before it.
_OWN_KEYS = (
    *("source", "reference", "generation", "text", "ids", "logprobs", "prompt_ids", "finish_reason"),
    *("tool_calls", "matching_calls", "messages", "tools", "prompt"),
)


@dataclass(frozen=True)
class Wanted:
    thinking: bool | None = None
    all_turns: bool = False
    stop_tokens: Sequence[str | int] = ()
    manners: list[dict[str, Any]] | None = None  # Of what a model in training has been taught so far.
    lots: list[int] | None = None  # These pick rows: see src/data/held_out.h.
    limit: int = sys.maxsize  # Of the rows that are picked.
    max_rows: int = sys.maxsize  # Of those that are read.

    def choose(self, rows: NumberedRows) -> NumberedRows:
        start, stride, below = self.lots or (0, 0, 1)
        chosen = ((number, row) for number, row in rows if (start + number * stride) % 2**64 < below)
        return itertools.islice(chosen, self.limit)


def prompts(source: Source, model: Path, options: Options, wanted: Wanted) -> Replies:
    stops = stop_ids(model, options, wanted.stop_tokens)
    if wanted.manners:
        options = options_as_taught(load_tokenizer(model), options, [Manner(**each) for each in wanted.manners])
    if wanted.thinking is not None:
        switch = thinking_arguments(ChatTemplate.chosen(load_tokenizer(model), options), wanted.thinking)
        options = dataclasses.replace(options, template_args=options.template_args | switch)
    encoder = _Encoder(model, options, wanted)
    read = itertools.count()

    def choose(rows: NumberedRows) -> NumberedRows:
        return wanted.choose(row for row, _ in zip(rows, read, strict=False))

    yield from convert_rows(source, encoder.layouts, options.bad_rows, encoder.prompts, 1, choose, wanted.max_rows)
    yield replies.result(stop_ids=stops, rows_read=next(read))


class _Encoder:
    """Loads the tokenizer and the template only when a row needs them, as a model may have neither."""

    def __init__(self, model: Path, options: Options, wanted: Wanted) -> None:
        self._model = model
        self._options = options
        self._wanted = wanted
        self.layouts = PromptLayouts(options.columns, options.system)

    def prompts(self, row: object, notes: Notes) -> list[Fields]:
        prompt, columns = self.layouts.read_prompt(row, notes)
        match prompt:
            case Conversation():
                found = self._turns(prompt, notes)
                if self._wanted.manners is not None:  # The model itself decides whether its answer has reasoning.
                    manner = Manner(0, self._options.template_args | dict(prompt.arguments))
                    found = [each | {"manner": vars(manner)} for each in found]
            case PlainPrompt(text, reference):
                ids = encode_plain(load_tokenizer(self._model), text, None, None)
                found = [{"ids": ids, "context": {"prompt": text}, **({"reference": reference} if reference else {})}]
            case Tokens(fields):
                found = [{"ids": checked_ids(fields["input_ids"]), "context": {}}]
        return [each | {"columns": _printable(columns)} for each in found]

    def _turns(self, conversation: Conversation, notes: Notes) -> list[Fields]:
        """A conversation that ends with the assistant has that turn written anew, and any other gets a next one."""
        messages = list(map(spell_message, conversation.messages))
        places = conversation.answers()
        if messages[-1]["role"] != "assistant":
            places.append(len(messages))
        start = start_of_row(conversation)
        places = [place for place in (places if self._wanted.all_turns else places[-1:]) if place > start]
        if not places:
            raise WorkerError("the conversation has nothing before its answer")
        tools = {"tools": conversation.tools} if conversation.tools else {}
        return [
            {"ids": ids, "context": {"messages": messages[:place], **tools}}
            | ({"reference": messages[place]} if place < len(messages) else {})
            for place, ids in zip(places, self._labeler.prompts(conversation, places, notes), strict=True)
        ]

    @functools.cached_property
    def _labeler(self) -> Labeler:
        return load_labeler(self._model, self._options)


def _printable(columns: dict[str, Any]) -> dict[str, Any]:
    """Under free keys, and in JSON."""
    kept = {}
    for key, value in strict_json.expressible(columns).items():
        name = key
        while name in _OWN_KEYS or (name != key and name in columns):
            name = f"row_{name}"
        kept[name] = value
    return kept
