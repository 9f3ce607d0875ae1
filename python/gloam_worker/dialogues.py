"""Gathers a conversation from a row: its messages, and what the row keeps beside them."""

import contextlib
import dataclasses
from collections.abc import Iterable
from typing import Any

from gloam_worker import cells
from gloam_worker.conversation import Conversation, Message
from gloam_worker.errors import LayoutError, WorkerError, located
from gloam_worker.messages import holds_messages, parse_entry, parse_messages
from gloam_worker.parts import parse_text
from gloam_worker.tools import name_of, parse_calls, parse_tools

DIALOGUES = ("messages", "conversations", "conversation")
QUESTIONS = ("instruction", "query", "question", "prompt")
ANSWERS = ("output", "response", "answer", "completion")
_PASSAGES = ("context", "passage", "paragraph", "article", "document", "background")


def one_of(fields: dict[str, Any], keys: Iterable[str]) -> str:
    found = [key for key in keys if key in fields]
    if len(found) > 1:
        listed = ", ".join(f'"{key}"' for key in found)
        raise WorkerError(f"a row can have one of these, but this has {listed}; --columns {found[1]}= leaves one out")
    return found[0] if found else ""


def take_text(fields: dict[str, Any], key: str) -> str:
    if not isinstance(text := fields.pop(key, ""), str):
        raise WorkerError(f'"{key}" must be a string, and is {text!r:.40}')
    return text


def take_conversation(fields: dict[str, Any], layout: str, *, needs_answer: bool = True) -> Conversation:
    """Removes from `fields` what it uses. `layout` is the key of the messages or the answer, or empty."""
    if layout in DIALOGUES:
        messages = parse_messages(fields.pop(layout), layout)
    else:
        messages = take_context(fields, layout)
        messages += take_answer(fields, layout) if layout else []
    if not (needs_answer or messages):
        raise WorkerError("the conversation has no messages")
    if needs_answer and not any(message.role == "assistant" for message in messages):
        raise LayoutError("the conversation has no assistant turn, so it has nothing to teach")
    return take_settings(fields, messages)


def take_context(fields: dict[str, Any], layout: str) -> list[Message]:
    """What comes before the answer, in a row that keeps its question under a key of its own."""
    return _take_history(fields) + _take_question(fields, layout)


def take_settings(fields: dict[str, Any], messages: list[Message]) -> Conversation:
    """The conversation of these messages, with the row's system message, tools and variables for the template."""
    tools = _take_tools(fields, messages)
    if any("tools" in message.extras for message in messages):
        messages = _from_glm_4(messages, {name_of(tool) for tool in tools})
    if system := parse_text(fields.pop("system", ""), "system"):
        if messages[0].role != "system":
            messages = [Message("system", system, place="system"), *messages]
        elif messages[0].content != system:
            raise WorkerError(f'"system" and {messages[0].place} are different system messages; keep one')
    with located("chat_template_kwargs"):
        arguments = cells.unwrap(fields.pop("chat_template_kwargs", None) or {})
        if not isinstance(arguments, dict):
            raise WorkerError('expected an object such as {"enable_thinking": false}')
    return Conversation(tuple(messages), tools, arguments)


def _message(place: str, **entry: object) -> list[Message]:
    with located(place):
        return list(parse_entry(entry, place))


def _take_history(fields: dict[str, Any]) -> list[Message]:
    with located("history"):
        history = cells.unwrap_list(fields.pop("history", [])) or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise WorkerError('"history" must be a list of [question, answer] pairs')
    return [
        message
        for index, pair in enumerate(history)
        for role, text in zip(("user", "assistant"), pair, strict=True)
        for message in _message(f"history[{index}]", role=role, content=text)
    ]


def _take_question(fields: dict[str, Any], layout: str) -> list[Message]:
    key = "prompt" if layout == "completion" and "prompt" in fields else one_of(fields, QUESTIONS) or "input"
    if holds_messages(fields[key]):  # The answers among them are context, unless they have a switch.
        messages = parse_messages(fields.pop(key), key)
        return [dataclasses.replace(message, loss=bool(message.loss)) for message in messages]
    if holds_messages(fields.get("input")) and fields["input"]:
        raise WorkerError(f'"input" holds a list, which cannot follow the text of "{key}"; --columns {key}= drops that')
    question = "\n".join(filter(None, (take_text(fields, name) for name in (key, "input"))))
    for name in _PASSAGES:
        if isinstance(passage := fields.get(name), list) and all(isinstance(each, str) for each in passage):
            passage = "\n".join(passage)
        if isinstance(passage, str) and not holds_messages(passage):
            del fields[name]
            question = question if passage.strip() in question else "\n".join(filter(None, (question, passage)))
    return _message(key, role="user", content=question)


def take_answer(fields: dict[str, Any], key: str) -> list[Message]:
    if holds_messages(fields[key]):
        is_spelled = isinstance(fields[key], str)
        messages = parse_messages(fields.pop(key), key)
        if is_spelled and messages[0].role != "assistant":
            raise WorkerError(
                f'"{key}" spells messages that do not start with an answer. If they are the conversation, use '
                f'--columns {key}=messages. If they are the text to teach, give the row as "messages"'
            )
        return messages
    reasoning = fields.pop("reasoning_content", None)
    if reasoning in ("on", "off"):
        raise WorkerError(f'"reasoning" is "{reasoning}", which is a mode; --columns reasoning= leaves it out')
    return _message(key, role="assistant", content=take_text(fields, key), reasoning=reasoning)


def _take_tools(fields: dict[str, Any], messages: list[Message]) -> tuple[dict[str, Any], ...]:
    """Z.ai's scripts have them in the system message, and slime in the row's metadata."""
    metadata = fields.get("metadata")
    if isinstance(metadata, str) and "tools" in metadata and metadata.lstrip().startswith("{"):
        with located("metadata"):
            metadata = cells.unwrap(metadata)
    places = {
        '"tools"': fields.pop("tools", None),
        '"metadata"': metadata.get("tools") if isinstance(metadata, dict) else None,
        **{message.place: message.extras.get("tools") for message in messages},
    }
    found = {place: tools for place, value in places.items() if value and (tools := parse_tools(value))}
    first_place, first = next(iter(found.items()), ("", ()))
    for place, tools in found.items():
        if tools != first:
            raise WorkerError(f'{first_place} and {place} have different "tools"; a conversation has one list of them')
    return first


def _from_glm_4(messages: list[Message], tool_names: set[str]) -> list[Message]:
    """There a system message may hold nothing but the tools, and a call is an answer in JSON that gets a result."""
    rewritten = []
    for message, next_role in zip(messages, [*(each.role for each in messages[1:]), None], strict=True):
        if message.role == "system" and message.extras.get("tools") and not message.content:
            continue
        changes: dict[str, Any] = {"extras": {key: value for key, value in message.extras.items() if key != "tools"}}
        if message.role == "assistant" and next_role in ("tool", None) and not (message.calls or message.muted):
            with contextlib.suppress(WorkerError):
                calls = parse_calls(message.content)
                if calls and all(call.name in tool_names for call in calls):
                    changes |= {"content": "", "calls": calls}
        rewritten.append(dataclasses.replace(message, **changes))
    return rewritten
