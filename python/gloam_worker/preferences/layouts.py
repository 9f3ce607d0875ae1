"""Reads a row as a pair, or as one answer with a label."""

import re
from collections.abc import Iterable
from typing import Any

from gloam_worker import cells, kinds, row_weights
from gloam_worker.conversation import Conversation
from gloam_worker.dialogues import DIALOGUES, one_of
from gloam_worker.errors import WorkerError, located
from gloam_worker.kinds import Kind
from gloam_worker.layouts import Completion, Layouts, layout_of, take_example
from gloam_worker.notes import Note, Notes
from gloam_worker.preferences.sides import Side, take_text_pair

ONLY_SFT_WEIGHS = "only --objective sft takes weights"
_TOKENS_IN_A_CELL = re.compile(r"""\s*\{\s*["'](input_ids|labels|attention_mask)["']\s*:\s*\[""")


class PreferenceLayouts(Layouts):
    def is_header(self, names: Iterable[str]) -> bool:
        """A table of another kind passes too, so that its first row can be refused with the objective it suits."""
        names = list(names)
        return super().is_header(names) or kinds.has_question(list(map(self._new_name, names)))

    def read_pair(self, row: object, notes: Notes) -> list[Side]:
        row, fields = self._open(row)
        if not kinds.is_pair(fields):
            raise kinds.wrong_kind(fields, '"chosen" and "rejected"')
        return self._pair(row, fields, notes)

    def read_rated(self, row: object, notes: Notes) -> list[Side]:
        """A pair counts as a good answer and a bad one."""
        row, fields = self._open(row)
        if kinds.is_pair(fields):
            return self._pair(row, fields, notes)
        key = "kto_tag" if "kto_tag" in fields else "label"
        if key not in fields or kinds.kind_of(fields) not in (Kind.RATED, Kind.SAMPLE):
            raise kinds.wrong_kind(fields, 'a prompt, an answer and a "label" of true or false')
        if (desirable := row_weights.truth_of(label := fields.pop(key))) is None:
            raise WorkerError(f'"{key}" is {label!r:.40}, but must be true or 1 for a good answer, or else false or 0')
        layout = layout_of(fields)
        if layout != "input_ids":  # Beside tokens a switch's name may be a mask's. Their sample shows any weight.
            _take_idle_switches(fields)
        example = take_example(fields, layout, notes)
        notes.add(Note.PLAIN_COMPLETIONS, count=isinstance(example, Completion))
        (example,) = self._review_row(row, fields, layout, [example], notes)
        (example,) = self._with_system([example], notes)
        start = _start_of_answer(example, layout) if isinstance(example, Conversation) else 0
        return [Side(layout, example, desirable, start)]

    def _pair(self, row: dict[str, Any], fields: dict[str, Any], notes: Notes) -> list[Side]:
        _take_idle_switches(fields)
        chosen, rejected = one_of(fields, kinds.CHOSEN), one_of(fields, kinds.REJECTED)
        if _holds_tokens(fields.get(chosen)) != _holds_tokens(fields[rejected]):
            raise WorkerError('only one side of the pair has "input_ids"; give both as tokens, or both as text')
        if _holds_tokens(fields[rejected]):
            sides = [self._take_tokens(fields, key, notes, desirable=key == chosen) for key in (chosen, rejected)]
        else:
            sides = take_text_pair(fields, set(map(self._new_name, row)), notes)
        examples = self._review_row(row, fields, "prompt", [side.example for side in sides], notes)
        examples = self._with_system(examples, notes)
        return [side.with_example(example) for side, example in zip(sides, examples, strict=True)]

    def _take_tokens(self, fields: dict[str, Any], key: str, notes: Notes, *, desirable: bool) -> Side:
        with located(key):
            row, own = self._open(cells.unwrap(fields.pop(key)))
            if "input_ids" not in own:
                raise WorkerError('there are no "input_ids"; add them')
            (example,) = self._review_row(row, own, "input_ids", [take_example(own, "input_ids", notes)], notes)
        return Side(key, example, desirable)


def _holds_tokens(side: object) -> bool:
    if isinstance(side, str):
        return bool(_TOKENS_IN_A_CELL.match(side))
    return isinstance(side, dict) and "input_ids" in side


def _take_idle_switches(fields: dict[str, Any]) -> None:
    """Removes those that change nothing, and refuses the others."""
    weight, switched_off_by = row_weights.take_switches(fields)
    if switched_off_by:
        raise WorkerError(
            f'"{switched_off_by}" switches the row off, which leaves no answer to score; remove the row, or use '
            "--bad-rows skip"
        )
    if weight != 1:
        raise WorkerError(f'"weight" is {weight}, but {ONLY_SFT_WEIGHS}; --columns weight= leaves it out')


def _start_of_answer(conversation: Conversation, layout: str) -> int:
    """In one list of messages, the label is about the last answer."""
    if layout in DIALOGUES:
        return conversation.answers()[-1]
    return sum(message.place.partition("[")[0] != layout for message in conversation.messages)
