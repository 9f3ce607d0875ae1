"""Tells a row's layout by its keys, and brings it into one of four forms."""

import contextlib
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from gloam_worker import cells, dialogues, keys, kinds, oddities, row_weights, token_fields
from gloam_worker.conversation import Conversation, Message
from gloam_worker.dialogues import ANSWERS, DIALOGUES, QUESTIONS, one_of, take_text
from gloam_worker.errors import LayoutError, WorkerError
from gloam_worker.files.rows import Verbatim
from gloam_worker.messages import holds_messages
from gloam_worker.notes import Note, Notes
from gloam_worker.spelling import plain, plain_fields

_SYSTEM_FLAG = "--system"  # The place of the message that it gives.
_CHAT_KEYS = ("reasoning_content", "system", "tools", "history", "chat_template_kwargs")
_TOKEN_KEYS = ("input_ids", "labels", "attention_mask", "loss_mask", "weights")
_LOSS_KEYS = ("loss", "weight", "chosen", "rejected", "label")
_KEYS = (*DIALOGUES, *QUESTIONS, "input", "context", *ANSWERS, *_CHAT_KEYS, "text", *_TOKEN_KEYS, *_LOSS_KEYS)
_SYNONYMS = {
    "system_prompt": "system",
    "functions": "tools",
    **dict.fromkeys(("reasoning", "thinking"), "reasoning_content"),
}
# These tie a result to its call. A template that has no use for them loses nothing.
_TOOL_RESULT_KEYS = {"tool_call_id", "name", "id"}


@dataclass(frozen=True)
class Document:
    text: str
    weight: float


@dataclass(frozen=True)
class Completion:
    prompt: str
    completion: str
    weight: float = 1.0


@dataclass(frozen=True)
class Tokens:
    fields: dict[str, Any]  # The C++ side checks them.


Example: TypeAlias = Conversation | Document | Completion | Tokens
_Form = TypeVar("_Form")


class Layouts:
    def __init__(self, columns: Mapping[str, str], system: str | None = None) -> None:
        """`columns` gives keys new names. An empty one drops its key."""
        renamed = {plain(old): _SYNONYMS.get(plain(new), plain(new)) for old, new in columns.items()}
        for new in renamed.values():
            if new and new not in _KEYS:
                raise WorkerError(f'--columns: "{new}" is not a key that gloam reads. Those are {", ".join(_KEYS)}')
        self._renamed = set(renamed)
        self._new_names = _SYNONYMS | renamed
        self._system = system

    def is_header(self, names: Iterable[str]) -> bool:
        found = set(map(self._new_name, names))
        is_known = kinds.is_exchange(found) or kinds.is_pair(found)
        return is_known or not found.isdisjoint((*DIALOGUES, "text", "input_ids"))

    def read(self, row: object, notes: Notes) -> Example:
        row, fields = self._open(row)
        given = dict(fields)
        try:
            layout = layout_of(fields)
            example = take_example(fields, layout, notes)
            (example,) = self._review_row(row, fields, layout, [example], notes)
        except LayoutError as error:
            raise WorkerError(kinds.refusal_under_sft(given, str(error))) from error
        notes.add(Note.REJECTED_UNUSED, count=kinds.is_pair(given))
        (example,) = self._with_system([example], notes)
        return example

    def _with_system(self, examples: Sequence[_Form], notes: Notes) -> list[_Form | Conversation]:
        """One row's examples with --system. If one side of a pair has its own, the pair may be about just that."""
        conversations = [each for each in examples if isinstance(each, Conversation)]
        notes.add(Note.SYSTEM_UNUSED, count=bool(self._system) and not conversations)
        has_own = any(message.role == "system" for each in conversations for message in each.messages)
        if not self._system or not conversations or has_own:
            return list(examples)
        first = Message("system", self._system, place=_SYSTEM_FLAG)
        return [dataclasses.replace(each, messages=(first, *each.messages)) for each in conversations]

    def _review_row(
        self, row: dict[str, Any], rest: dict[str, Any], layout: str, examples: Sequence[Example], notes: Notes
    ) -> list[Example]:
        """Answers for the keys that the row's examples have left over in `rest`, and for those of their messages."""
        for key, value in rest.items():
            spelled = next(name for name in row if self._new_name(name) == key)
            _refuse_if_it_matters(key, spelled, value, layout, examples)
            notes.add(Note.UNKNOWN_ROW_KEYS, key)
        reviewed = [self._review_messages(each, notes) if isinstance(each, Conversation) else each for each in examples]
        for oddity in dict.fromkeys(oddity for example in reviewed for oddity in _oddities_of(example)):
            notes.add(Note.ODDITIES, oddity)
        return reviewed

    def _review_messages(self, conversation: Conversation, notes: Notes) -> Conversation:
        messages = tuple(self._review(message, notes) for message in conversation.messages)
        return dataclasses.replace(conversation, messages=messages)

    def _open(self, row: object) -> tuple[dict[str, Any], dict[str, Any]]:
        """The row as it is, and with its keys as gloam knows them."""
        if not isinstance(row, dict):
            raise WorkerError('a row must be one JSON object, such as {"messages": […]}')
        fields = plain_fields(row, self._new_names)
        for key in keys.MEDIA:
            if fields.pop(key, None):
                raise WorkerError(f'the row has "{key}", and gloam trains on text only; --columns {key}= leaves it out')
        return row, fields

    def _new_name(self, key: str) -> str:
        return self._new_names.get(plain(key), plain(key))

    def _review(self, message: Message, notes: Notes) -> Message:
        """Without the unknown keys that --columns drops. The template gets the others, and may print them."""
        extras = {key: value for key, value in message.extras.items() if self._new_name(key)}
        of_calls = {key: value for call in message.calls for key, value in call.extras.items() if self._new_name(key)}
        for key, value in (extras | of_calls).items():
            remedy = f"--columns {key}= leaves it out"
            if key in keys.MEDIA and value:
                raise WorkerError(f'{message.place} has "{key}", and gloam trains on text only; {remedy}')
            if keys.may_steer_loss(key, value):
                raise WorkerError(
                    f'{message.place}: "{key}" is not supported, and may say what not to teach. Switch a message or a '
                    f'part with "loss": true or false; {remedy}'
                )
            if key in extras and (message.role != "tool" or key not in _TOOL_RESULT_KEYS):
                notes.add(Note.UNKNOWN_MESSAGE_KEYS, key)
        return message if extras == message.extras else dataclasses.replace(message, extras=extras)


def start_of_row(conversation: Conversation) -> int:
    """The index of the first message that the row itself has."""
    return int(conversation.messages[0].place == _SYSTEM_FLAG)


def layout_of(fields: dict[str, Any]) -> str:
    """The key that holds what the row teaches.

    Datasets often keep the source of their messages beside them, and a rendered text beside a question and an answer.
    """
    if fields.keys().isdisjoint((*DIALOGUES, "input_ids")) and kinds.is_exchange(fields):
        return one_of(fields, ANSWERS)
    if layout := one_of(fields, (*DIALOGUES, "text", "input_ids")):
        return layout
    found = ", ".join(f'"{key}"' for key in list(fields)[:12]) or "no keys"
    raise LayoutError(
        'a row needs "messages", "conversations", "instruction" and "output", "prompt" and "completion", "text" or '
        f'"input_ids", but this has {found}. Fill in what is missing, or rename keys with --columns OLD=NEW'
    )


def take_example(fields: dict[str, Any], layout: str, notes: Notes) -> Example:
    """Removes from `fields` what it uses."""
    if layout in ANSWERS and not any(fields.get(key) for key in QUESTIONS) and fields.get("input"):
        notes.add(Note.NO_QUESTION)
    lists = token_fields.take_lists(fields) if layout == "input_ids" else {}
    weight = row_weights.take(fields, layout, notes)
    if layout == "input_ids":
        return Tokens(token_fields.ids_and_labels(lists, weight))
    if layout == "text":
        given = fields["text"]
        if isinstance(given, str) and not isinstance(given, Verbatim) and holds_messages(given):
            raise WorkerError('"text" holds messages, which must not be taught as text; use --columns text=messages')
        if not (text := take_text(fields, "text")):
            raise WorkerError('"text" must be a string that is not empty')
        return Document(text, weight)
    is_pair = layout == "completion" and "prompt" in fields
    if is_pair and not (holds_messages(fields["prompt"]) or holds_messages(fields[layout])):
        return Completion(take_text(fields, "prompt"), take_text(fields, layout), weight)
    conversation = dialogues.take_conversation(fields, layout)
    messages = (
        dataclasses.replace(message, weight=message.weight * weight, loss=message.loss if weight else False)
        for message in conversation.messages
    )
    return dataclasses.replace(conversation, messages=tuple(messages))


def _refuse_if_it_matters(key: str, spelled: str, value: object, layout: str, examples: Sequence[Example]) -> None:
    """For a key that the row's layout has no use for. Only metadata may be passed over."""
    remedy = f"--columns {plain(spelled)}= leaves it out"
    example = examples[0]  # All are of one form.
    if key in ("tools", "system", "history", "labels") and value:
        home = "input_ids" if key == "labels" else "messages"
        raise WorkerError(f'"{spelled}" goes with "{home}", and not with "{layout}"; {remedy}')
    if keys.may_steer_loss(key, value):
        raise WorkerError(
            f'"{spelled}" is not supported, and may say what not to teach. Switch a row or a message with "loss": '
            f"true or false; {remedy}"
        )
    if isinstance(example, Tokens):  # Any text beside tokens is their source.
        if token_fields.may_place_loss(key, value):
            raise WorkerError(
                f'"{spelled}" is not supported, and may say which tokens to teach. Give those as "labels" or as '
                f'"loss_mask", with an entry for each of the input_ids; {remedy}'
            )
        return
    # A text is whole by itself, while an answer may rest on any prose beside it.
    matters = keys.names_content if isinstance(example, Document) else keys.may_hold_content
    if not matters(key, value) or _adds_nothing(key, value, examples):
        return
    advice = f'Move it into "{layout}"'
    if key in ("enable_thinking", "reasoning_effort"):
        advice = 'Move it into "chat_template_kwargs"'
    elif layout in ANSWERS and isinstance(example, Conversation) and key != "context":
        advice = f"--columns {plain(spelled)}=context adds it to the question, and =system or =reasoning puts it there"
    raise LayoutError(f'the model would never see "{spelled}". {advice}; {remedy}')


def _adds_nothing(key: str, value: object, examples: Sequence[Example]) -> bool:
    """Whether the value is the source of the examples, or a rendering of them."""
    texts = [text for example in examples for text in _texts_of(example)]
    if key == "text" and isinstance(value, str) and all(text.strip().partition("\n")[0] in value for text in texts):
        return True
    if isinstance(value, str) and holds_messages(value):
        with contextlib.suppress(WorkerError):
            value = cells.unwrap(value)
    return keys.repeats(value, "\n".join([*texts, "system user human assistant gpt tool"]))


def _texts_of(example: Example) -> list[str]:
    match example:
        case Conversation(messages):
            return [text for message in messages for text in (message.content, message.reasoning or "")]
        case Document(text):
            return [text]
        case Completion(prompt, completion):
            return [prompt, completion]
        case Tokens():
            return []


def _oddities_of(example: Example) -> Iterable[str]:
    if isinstance(example, Conversation):
        return oddities.in_conversation(example)
    return oddities.in_texts(_texts_of(example))
