"""Tells a row's layout by its keys, and brings it into one of four forms."""

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from gloam_worker import oddities, strict_json
from gloam_worker.conversation import Conversation, Message
from gloam_worker.errors import WorkerError, located
from gloam_worker.messages import parse_message, parse_messages, parse_tools
from gloam_worker.notes import Note, Notes
from gloam_worker.spelling import plain, plain_fields

_DIALOGUES = ("messages", "conversations", "conversation")
_QUESTIONS = ("instruction", "query", "question", "prompt")
_ANSWERS = ("output", "response", "answer", "completion")
_TOKEN_KEYS = ("input_ids", "labels", "attention_mask")
_MEDIA = ("images", "image", "videos", "video", "audios", "audio")
_CHAT_KEYS = ("system", "tools", "history", "chat_template_kwargs")
# These tie a result to its call. A template that has no use for them loses nothing.
_TOOL_RESULT_KEYS = {"tool_call_id", "name", "id"}
_SYNONYMS = {"system_prompt": "system", "functions": "tools", "reasoning": "reasoning_content"}
_KEYS = (*_DIALOGUES, *_QUESTIONS, "input", *_ANSWERS, "reasoning_content", *_CHAT_KEYS, "text", *_TOKEN_KEYS)


@dataclass(frozen=True)
class Document:
    text: str


@dataclass(frozen=True)
class Completion:
    prompt: str
    completion: str


@dataclass(frozen=True)
class Tokens:
    fields: dict[str, Any]  # The C++ side checks them.


Example: TypeAlias = Conversation | Document | Completion | Tokens


class Layouts:
    def __init__(self, columns: Mapping[str, str]) -> None:
        """`columns` gives keys new names. An empty one drops its key."""
        renamed = {plain(old): _SYNONYMS.get(plain(new), plain(new)) for old, new in columns.items()}
        for new in renamed.values():
            if new and new not in _KEYS:
                raise WorkerError(f'--columns: "{new}" is not a key that gloam reads. Those are {", ".join(_KEYS)}')
        self._new_names = _SYNONYMS | renamed

    def is_header(self, names: Iterable[str]) -> bool:
        keys = {self._new_names.get(plain(name), plain(name)) for name in names}
        return _is_exchange(keys) or not keys.isdisjoint((*_DIALOGUES, "text", "input_ids"))

    def read(self, row: object, notes: Notes) -> Example:
        if not isinstance(row, dict):
            raise WorkerError('a row must be one JSON object, such as {"messages": […]}')
        fields = plain_fields(row, self._new_names)
        for key in _MEDIA:
            if fields.pop(key, None):
                raise WorkerError(f'the row has "{key}", and gloam trains on text only; --columns {key}= leaves it out')
        layout = _layout_of(fields)
        if layout in _ANSWERS and not any(fields.get(key) for key in _QUESTIONS) and fields.get("input"):
            notes.add(Note.NO_QUESTION)
        example = _take_example(fields, layout)
        for key in ("tools", "system", "history", "labels"):
            if fields.get(key):
                home = "input_ids" if key == "labels" else "messages"
                raise WorkerError(
                    f'"{key}" goes with "{home}", and not with "{layout}"; --columns {key}= leaves it out'
                )
        for key in fields:
            notes.add(Note.UNKNOWN_ROW_KEYS, key)
        _review(example, notes)
        return example


def _review(example: Example, notes: Notes) -> None:
    found: Iterable[str] = ()
    match example:
        case Conversation(messages):
            found = oddities.in_conversation(example)
            for message in messages:
                for key in message.extras:
                    if message.role != "tool" or key not in _TOOL_RESULT_KEYS:
                        notes.add(Note.UNKNOWN_MESSAGE_KEYS, key)
        case Document() | Completion():
            found = oddities.in_texts(vars(example).values())
    for oddity in found:
        notes.add(Note.ODDITIES, oddity)


def _is_exchange(keys: set[str]) -> bool:
    return not keys.isdisjoint(_ANSWERS) and not keys.isdisjoint((*_QUESTIONS, "input"))


def _layout_of(fields: dict[str, Any]) -> str:
    """The key that holds what the row teaches.

    Datasets often keep the source of their messages beside them, and a rendered text beside a question and an answer.
    """
    if fields.keys().isdisjoint((*_DIALOGUES, "input_ids")) and _is_exchange(set(fields)):
        return _one_of(fields, _ANSWERS)
    if layout := _one_of(fields, (*_DIALOGUES, "text", "input_ids")):
        return layout
    found = ", ".join(f'"{key}"' for key in list(fields)[:12]) or "no keys"
    raise WorkerError(
        'a row needs "messages", "conversations", "instruction" and "output", "prompt" and "completion", "text" or '
        f'"input_ids", but this has {found}. Fill in what is missing, or rename keys with --columns OLD=NEW'
    )


def _one_of(fields: dict[str, Any], keys: Iterable[str]) -> str:
    found = [key for key in keys if key in fields]
    if len(found) > 1:
        listed = ", ".join(f'"{key}"' for key in found)
        raise WorkerError(f"a row can have one of these, but this has {listed}; --columns {found[1]}= leaves one out")
    return found[0] if found else ""


def _take_example(fields: dict[str, Any], layout: str) -> Example:
    """Removes from `fields` what it uses."""
    if layout == "input_ids":
        return Tokens({key: _take_list(fields, key) for key in _TOKEN_KEYS if key in fields})
    if layout == "text":
        if not (text := _take_text(fields, "text")):
            raise WorkerError('"text" must be a string that is not empty')
        return Document(text)
    if layout in _DIALOGUES:
        return _take_conversation(fields, parse_messages(fields.pop(layout), layout))
    if layout != "completion" or "prompt" not in fields:
        return _take_conversation(fields, _take_exchange(fields, layout))
    if _holds_messages(fields["prompt"]):
        context = parse_messages(fields.pop("prompt"), "prompt")
        context = [dataclasses.replace(message, loss=bool(message.loss)) for message in context]
        return _take_conversation(fields, context + parse_messages(fields.pop(layout), layout))
    return Completion(_take_text(fields, "prompt"), _take_text(fields, layout))


def _holds_messages(value: object) -> bool:
    return isinstance(value, list) or (isinstance(value, str) and value.startswith(('[{"role"', '[{"content"')))


def _take_list(fields: dict[str, Any], key: str) -> object:
    value = fields.pop(key, [])
    with located(key):
        return strict_json.parse(value) if isinstance(value, str) and value.lstrip().startswith("[") else value


def _take_text(fields: dict[str, Any], key: str) -> str:
    if not isinstance(text := fields.pop(key, ""), str):
        raise WorkerError(f'"{key}" must be a string, and is {text!r:.40}')
    return text


def _take_exchange(fields: dict[str, Any], answer_key: str) -> list[Message]:
    """Alpaca's layout and its relatives: a question and an answer, perhaps after earlier pairs of them."""
    question_key = _one_of(fields, _QUESTIONS) or "input"
    question = "\n".join(filter(None, (_take_text(fields, key) for key in (question_key, "input"))))
    history = _take_list(fields, "history") or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise WorkerError('"history" must be a list of [question, answer] pairs')
    entries: list[tuple[str, dict[str, object]]] = [
        (f"history[{index}]", {"role": role, "content": text})
        for index, pair in enumerate(history)
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    answer = {"content": _take_text(fields, answer_key), "reasoning": fields.pop("reasoning_content", None)}
    entries += [(question_key, {"role": "user", "content": question}), (answer_key, {"role": "assistant", **answer})]
    messages = []
    for place, entry in entries:
        with located(place):
            messages.append(parse_message(entry, place))
    return messages


def _take_conversation(fields: dict[str, Any], messages: list[Message]) -> Conversation:
    if not any(message.role == "assistant" for message in messages):
        raise WorkerError("the conversation has no assistant turn, so it has nothing to teach")
    if system := _take_text(fields, "system"):
        if messages[0].role != "system":
            messages.insert(0, Message("system", system, place="system"))
        elif messages[0].content != system:
            raise WorkerError(f'"system" and {messages[0].place} are different system messages; keep one')
    with located("chat_template_kwargs"):
        arguments = strict_json.unwrap(fields.pop("chat_template_kwargs", None) or {})
        if not isinstance(arguments, dict):
            raise WorkerError('expected an object such as {"enable_thinking": false}')
    return Conversation(tuple(messages), parse_tools(fields.pop("tools", [])), arguments)
