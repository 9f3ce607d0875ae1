"""Reads a row as a prompt. It need have no answer, and what the prompt leaves over is kept and not refused."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

from gloam_worker import dialogues, keys, token_fields
from gloam_worker.conversation import Conversation
from gloam_worker.dialogues import ANSWERS, DIALOGUES, QUESTIONS, one_of, take_text
from gloam_worker.errors import WorkerError
from gloam_worker.layouts import Layouts, Tokens
from gloam_worker.messages import holds_messages
from gloam_worker.notes import Note, Notes


@dataclass(frozen=True)
class PlainPrompt:
    text: str
    reference: str | None


PromptRow: TypeAlias = Conversation | PlainPrompt | Tokens


class PromptLayouts(Layouts):
    def is_header(self, names: Iterable[str]) -> bool:
        names = list(names)
        return super().is_header(names) or any(self._new_name(name) in QUESTIONS for name in names)

    def read_prompt(self, row: object, notes: Notes) -> tuple[PromptRow, dict[str, Any]]:
        """The prompt, and the row's other columns under the row's own keys."""
        row, fields = self._open(row)
        given = set(fields)
        prompt = take_prompt(fields, set(map(self._new_name, row)), notes)
        if isinstance(prompt, Conversation):
            prompt = self._review_messages(prompt, notes)
        for key, value in fields.items():
            if key not in ANSWERS and not isinstance(prompt, Tokens) and keys.may_hold_content(key, value):
                notes.add(Note.UNSEEN_COLUMNS, key)
        (prompt,) = self._with_system([prompt], notes)
        used = given - set(fields) - {*ANSWERS, "labels"}
        return prompt, {key: value for key, value in row.items() if self._new_name(key) not in (*used, "")}


def _can_be_a_turn(answer: object) -> bool:
    """A number, or a list of the answers that count as right, is for whoever judges the model."""
    return all(isinstance(each, dict) for each in answer) if isinstance(answer, list) else isinstance(answer, str)


def take_prompt(fields: dict[str, Any], columns: set[str], notes: Notes) -> PromptRow:
    """Removes from `fields` what it uses. `columns` also has the keys whose values are null."""
    layout = one_of(fields, (*DIALOGUES, "input_ids"))
    if layout == "input_ids":
        return Tokens(token_fields.ids_and_labels(token_fields.take_lists(fields)))
    if layout:
        return dialogues.take_conversation(fields, layout, needs_answer=False)
    if fields.keys().isdisjoint((*QUESTIONS, "input")):
        found = ", ".join(f'"{key}"' for key in list(fields)[:12]) or "no keys"
        raise WorkerError(
            f'a prompt needs "messages", "question", "prompt" or "input_ids", but this row has {found}. Rename a key '
            "with --columns: KEY=question goes through the chat template, and KEY=prompt is continued as it is"
        )
    answer = one_of({key: value for key, value in fields.items() if value and _can_be_a_turn(value)}, ANSWERS)
    if holds_messages(fields.get("prompt")):  # Data for RL often keeps the bare question beside it.
        beside = {key: fields.pop(key) for key in QUESTIONS if key != "prompt" and key in fields}
        conversation = dialogues.take_conversation(fields, answer, needs_answer=False)
        fields.update(beside)
        return conversation
    # As in training the keys decide, so that an empty answer does not change how its row is prompted.
    signs = {*fields, *(() if answer else columns.intersection(ANSWERS))}
    is_plain = "prompt" in fields and signs.isdisjoint({*ANSWERS, "system", "tools"} - {"completion"})
    if is_plain and not holds_messages(fields.get(answer)):
        notes.add(Note.PLAIN_PROMPTS)
        return PlainPrompt(take_text(fields, "prompt"), take_text(fields, answer) if answer else None)
    return dialogues.take_conversation(fields, answer, needs_answer=False)
