"""Reads lists of messages as OpenAI, Anthropic, ShareGPT and other trainers spell them."""

import dataclasses
import itertools
import re
from collections.abc import Iterator
from typing import Any

from gloam_worker import cells, keys, weights
from gloam_worker.conversation import THINK_CLOSE, THINK_OPEN, Message, Stretch
from gloam_worker.errors import WorkerError, located
from gloam_worker.keys import Switch
from gloam_worker.parts import Kind, Part, cut_by_offsets, kind_of, parse_calling, parse_parts
from gloam_worker.spelling import plain, plain_fields
from gloam_worker.tools import parse_calls

_CALL = "tool_call"  # A role that holds nothing but calls. They belong to the assistant's turn before it, if any.
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot"), "assistant"),
    **dict.fromkeys(("tool", "tool_response", "function", "function_response", "ipython"), "tool"),
    **dict.fromkeys(("observation", "observations"), "tool"),
    **dict.fromkeys(("tool_call", "function_call"), _CALL),
}
# OpenAI's Responses list these parts among the messages, with no role.
_ROLES_OF_ITEMS = {Kind.REASONING: "assistant", Kind.CALL: _CALL, Kind.RESULT: "tool"}
_KEYS = {
    "from": "role",
    "value": "content",
    "functions": "tools",
    **dict.fromkeys(("reasoning", "thinking"), "reasoning_content"),
}
_OPENS_OBJECTS = re.compile(r"""\s*(\[\s*)?\{\s*["']""")
_NAMES_A_ROLE = re.compile(rf"""["'](role|from)["']\s*:\s*["']({"|".join(_ROLES)})["']""", re.IGNORECASE)


def holds_messages(value: object) -> bool:
    """Whether the value of a key that may have a text is messages instead, perhaps spelled out in a table's cell."""
    if isinstance(value, str) and _OPENS_OBJECTS.match(value) and _NAMES_A_ROLE.search(value):
        try:
            value = cells.unwrap(value)
        except WorkerError:  # A damaged list, of which `parse_messages` will say so.
            return str(value).lstrip().startswith("[")
        return all(map(_is_message, value if isinstance(value, list) else [value]))
    return isinstance(value, list) or _is_message(value)


def _is_message(value: object) -> bool:
    names = {_KEYS.get(plain(key), plain(key)) for key in value} if isinstance(value, dict) else set()
    return kind_of(value) in _ROLES_OF_ITEMS or ("role" in names and not names.isdisjoint(("content", "tool_calls")))


def parse_messages(messages: object, key: str) -> list[Message]:
    """`key` is where the row has them."""
    if isinstance(messages, str) and messages.lstrip().startswith(("[", "{")):
        with located(key):
            messages = cells.unwrap(messages)
    if _is_message(messages):
        messages = [messages]
    if not isinstance(messages, list):
        raise WorkerError(f'"{key}" must be a list of objects with "role" and "content"')
    parsed: list[Message] = []
    for index, entry in enumerate(messages):
        with located(place := f"{key}[{index}]"):
            for message in (message for half in _without_pairs(entry) for message in parse_entry(half, place)):
                if parsed and _is_one_turn(parsed[-1], message):
                    parsed.append(_joined(parsed.pop(), message))
                else:
                    parsed.append(dataclasses.replace(message, role="assistant") if message.role == _CALL else message)
    return parsed


def _without_pairs(entry: object) -> list[object]:
    """ms-swift's ShareGPT rows hold a whole round in one object."""
    if isinstance(entry, dict) and entry.keys() == {"human", "assistant"}:
        return [{"role": role, "content": entry[role]} for role in ("human", "assistant")]
    return [entry]


def _is_one_turn(first: Message, second: Message) -> bool:
    """Some formats give a turn's reasoning, or its calls, a message of their own."""
    if first.role != "assistant" or second.role != "assistant":
        return first.role == "assistant" and second.role == _CALL
    only_reasons = _reasons(first) and not first.calls and not first.content.rpartition(THINK_CLOSE)[2].strip()
    return only_reasons and not _reasons(second)


def _reasons(message: Message) -> bool:
    return bool(message.reasoning) or THINK_CLOSE in message.content


def _joined(first: Message, second: Message) -> Message:
    switches = {first.loss, second.loss} - {None}
    if len(switches) > 1:
        raise WorkerError(f'this is part of the turn in {first.place}, but their "loss" switches differ')
    given = {message.weight for message in (first, second) if message.loss}
    if len(given) > 1:
        raise WorkerError(f'this is part of the turn in {first.place}, so it must have the same "weight"')
    if second.reasoning:
        raise WorkerError(f"this call is part of the turn in {first.place}; move its reasoning there")
    shift = len(first.content)
    return dataclasses.replace(
        first,
        content=first.content + second.content,
        calls=first.calls + second.calls,
        extras=first.extras | second.extras,
        loss=next(iter(switches), None),
        weight=next(iter(given), 1.0),
        muted=(*first.muted, *(Stretch(False, each.start + shift, each.end + shift) for each in second.muted)),
    )


def parse_entry(entry: object, place: str) -> Iterator[Message]:
    """One message, unless it has tool results among its parts: each of those is a message of its own."""
    if not isinstance(entry, dict):
        raise WorkerError('a message must be an object with "role" and "content"')
    fields = plain_fields(entry, _KEYS)
    if "role" not in fields and (kind := kind_of(entry)) in _ROLES_OF_ITEMS:
        fields = {"role": _ROLES_OF_ITEMS[kind], "content": [entry]}
    role = _parse_role(fields.pop("role", None))
    if role == "tool" and "content" in entry:  # A tool may return null.
        _refuse_data(fields.setdefault("content", ""))
    weight = weights.take_factor(fields)
    switch = keys.take_switch(fields)
    parts = _take_parts(fields, role)
    for are_results, run in itertools.groupby(parts, lambda part: part.kind is Kind.RESULT):
        if are_results:
            yield from (_assemble("tool", [result], switch, fields, place) for result in run)
        else:
            yield dataclasses.replace(_assemble(role, list(run), switch, fields, place), weight=weight)


def _refuse_data(result: object) -> None:
    """Read as parts, the objects that a tool returned would lose all their keys but one."""
    for part in result if isinstance(result, list) else ():
        fields = plain_fields(part, {}) if isinstance(part, dict) else {}
        keys.take_switch(fields)
        if len(fields) > 1 and fields.keys().isdisjoint(("type", "output")):
            raise WorkerError('"content" must be a string or a list of parts; save what the tool returned as a string')


def _parse_role(role: object) -> str:
    if isinstance(role, str) and plain(role) in _ROLES:
        return _ROLES[plain(role)]
    found = 'there is no "role"' if role is None else f'"{role}" is not a role'
    raise WorkerError(f"{found}; the roles are system, user, assistant and tool")


def _take_parts(fields: dict[str, Any], role: str) -> list[Part]:
    has_content = "content" in fields or "refusal" in fields or "tools" in fields
    content = fields.pop("content") if "content" in fields else fields.pop("refusal", "")
    parts = parse_parts(fields.pop("reasoning_content", []), "reasoning_content", Kind.REASONING)
    details = next((key for key in ("train_detail", "training_detail") if not keys.is_empty(fields.get(key))), None)
    if role == _CALL:
        parts += parse_calling(content)
    elif details:
        parts += cut_by_offsets(content, fields.pop(details), details)
    else:
        parts += parse_parts(content, "content") or [Part(Kind.TEXT)]
    if calls := parse_calls(fields.pop("tool_calls", [])) + parse_calls(fields.pop("function_call", [])):
        parts.append(Part(Kind.CALL, calls=calls))

    if role == _CALL and not any(part.calls for part in parts):
        raise WorkerError("there is no call in this message")
    if not (has_content or any(part.text or part.calls for part in parts)):
        raise WorkerError('there is no "content"')
    return parts


def _assemble(role: str, parts: list[Part], switch: Switch | None, fields: dict[str, Any], place: str) -> Message:
    content = "".join(part.text for part in parts if part.kind in (Kind.TEXT, Kind.RESULT))
    reasoning = _reasoning_of(parts, content)
    calls = tuple(call for part in parts for call in part.calls)
    extras = fields | {key: value for part in parts for key, value in part.extras.items()}
    if role not in ("assistant", _CALL):
        if reasoning or calls:
            raise WorkerError('only an assistant message can have "reasoning_content" or "tool_calls"')
        for each in filter(None, (switch, *(part.switch for part in parts))):
            if each.on:
                raise WorkerError(f'only the assistant\'s turns can carry loss; remove "{each.key}" from this message')
        return Message(role, content, reasoning, extras=extras, place=place)
    if content.lstrip().startswith(THINK_OPEN) and THINK_CLOSE not in content:
        raise WorkerError(f"the content opens a think block and never closes it; add {THINK_CLOSE}")
    return Message(role, content, reasoning, calls, extras, place=place, **_loss_of(parts, switch))


def _reasoning_of(parts: list[Part], content: str) -> str | None:
    texts = [part.text for part in parts if part.kind is Kind.REASONING]
    if texts and not content.lstrip().startswith(THINK_OPEN):
        return "".join(texts)
    if "".join(texts).strip():
        raise WorkerError('there is both "reasoning_content" and a think block in the content; keep one')
    return None  # Given even a blank string, templates write a think block of their own before the content's.


def _loss_of(parts: list[Part], of_message: Switch | None) -> dict[str, Any]:
    """A message's `loss` and `muted`. A part's own switch wins over its message's."""
    switches = [part.switch or of_message for part in parts if part.text.strip() or part.calls] or [of_message]
    states = {switch and switch.on for switch in switches}
    if states == {False}:
        return {"loss": False}
    muted, lengths = [], dict.fromkeys(Kind, 0)
    for part in parts:
        start, lengths[part.kind] = lengths[part.kind], lengths[part.kind] + len(part.text)
        if (switch := part.switch or of_message) and not switch.on:
            if part.calls:
                raise WorkerError(f'a turn\'s calls carry loss if any of its text does, so "{switch.key}" cannot hold')
            muted.append(Stretch(part.kind is Kind.REASONING, start, lengths[part.kind]))
    return {"loss": True if True in states else None, "muted": tuple(muted)}
