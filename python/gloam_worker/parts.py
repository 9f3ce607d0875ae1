"""Reads a message's content as typed parts: OpenAI's, Anthropic's, LLaMA-Factory's and Axolotl's."""

import dataclasses
import enum
import re
from dataclasses import dataclass, field
from typing import Any

from gloam_worker import keys
from gloam_worker.conversation import THINK_CLOSE, THINK_OPEN, ToolCall
from gloam_worker.errors import WorkerError
from gloam_worker.keys import Switch
from gloam_worker.spelling import plain, plain_fields
from gloam_worker.tools import parse_calls


class Kind(enum.Enum):
    """Each is the keys that may hold such a part's payload."""

    TEXT = ("text", "value", "content", "refusal")
    REASONING = ("thinking", "reasoning", "text", "value", "content")
    CALL = ("value", "tool_call", "content")
    RESULT = ("content", "output", "result", "value", "text")


_KINDS = {
    **dict.fromkeys(("text", "input_text", "output_text", "summary_text", "refusal"), Kind.TEXT),
    **dict.fromkeys(("reasoning", "thinking", "reasoning_text"), Kind.REASONING),
    **dict.fromkeys(("tool_call", "tool_use", "function_call"), Kind.CALL),
    **dict.fromkeys(("tool_result", "tool_response", "function_call_output"), Kind.RESULT),
}
_KEYS = dict.fromkeys(("tool_use_id", "call_id"), "tool_call_id") | {"input": "arguments"}
_TAGGED_CALL = re.compile(r"\s*<tool_call>(.*?)</tool_call>\s*", re.DOTALL)


@dataclass(frozen=True)
class Part:
    kind: Kind
    text: str = ""
    calls: tuple[ToolCall, ...] = ()
    switch: Switch | None = None
    extras: dict[str, Any] = field(default_factory=dict)  # What its message must answer for, or pass on.


def kind_of(part: object) -> Kind | None:
    """None, unless it is an object with a known `type`."""
    spelled = part.get("type") if isinstance(part, dict) else None
    return _KINDS.get(plain(spelled)) if isinstance(spelled, str) else None


def parse_parts(content: object, key: str, text_is: Kind = Kind.TEXT) -> list[Part]:
    """`key` is where the message has them."""
    if not isinstance(content, str | list):
        raise WorkerError(f'"{key}" must be a string or a list of parts')
    entries = [content] if isinstance(content, str) else content
    return [part for entry in entries for part in _parse_part(entry, key, text_is)]


def parse_text(content: object, key: str, separator: str = "") -> str:
    """For a place that takes nothing but text."""
    parts = parse_parts(content, key)
    for part in parts:
        if part.kind is not Kind.TEXT or part.extras or (part.switch and part.switch.on):
            found = next(iter(part.extras), part.switch.key if part.switch else part.kind.name.lower())
            raise WorkerError(f'"{key}" takes only text, but a part of it has "{found}"')
    return separator.join(part.text for part in parts)


def parse_calling(content: object) -> list[Part]:
    """The content of a role that holds calls. LLaMA-Factory puts the reasoning before them, and may tag each."""
    if isinstance(content, list) and any(map(kind_of, content)):
        return parse_parts(content, "content")
    parts = []
    if isinstance(content, str) and content.lstrip().startswith(THINK_OPEN):
        reasoning, _, content = content.lstrip().removeprefix(THINK_OPEN).partition(THINK_CLOSE)
        parts.append(Part(Kind.REASONING, reasoning))
    is_tagged = isinstance(content, str) and content.lstrip().startswith("<tool_call>")
    for calls in filter(None, _TAGGED_CALL.split(str(content))) if is_tagged else [content]:
        parts.append(Part(Kind.CALL, calls=parse_calls(calls)))
    return parts


def cut_by_offsets(text: object, details: object, key: str) -> list[Part]:
    """Axolotl's switches for stretches of characters. Both ends are included, and what none covers carries no loss."""
    wrong = f'"{key}" goes with a string, and lists {{"begin_offset": …, "end_offset": …, "train": …}} in order'
    if not (isinstance(text, str) and isinstance(details, list)):
        raise WorkerError(wrong)
    parts, done = [], 0
    for detail in details:
        match detail:
            case {"begin_offset": int(first), "end_offset": int(last), "train": bool(on)} if done <= first <= last:
                parts.append(Part(Kind.TEXT, text[done:first], switch=Switch(key, False)))
                parts.append(Part(Kind.TEXT, text[first : last + 1], switch=Switch(key, on)))
                done = last + 1
            case _:
                raise WorkerError(wrong)
    return [*parts, Part(Kind.TEXT, text[done:], switch=Switch(key, False))]


def _parse_part(entry: object, key: str, text_is: Kind) -> list[Part]:
    if isinstance(entry, str):
        return [Part(text_is, entry)]
    fields = plain_fields(entry, _KEYS) if isinstance(entry, dict) else {}
    fields.setdefault("type", "tool_result" if "output" in fields else "text")
    if (kind := kind_of(fields)) is None:
        raise WorkerError(f'"{key}" has a part of type "{fields["type"]}", and gloam trains on text only')
    del fields["type"]
    switch = keys.take_switch(fields)
    holders = [name for name in kind.value if name in fields]
    holder = next((name for name in holders if not keys.is_empty(fields[name])), next(iter(holders), None))
    payload = fields.pop(holder) if holder else None

    if kind is Kind.CALL:
        parts = [Part(kind, calls=parse_calls(payload or _take_call(fields)))]
    elif kind is Kind.RESULT:
        text = parse_text("" if payload is None else payload, holder or key)
        parts = [Part(kind, text, extras={name: fields[name] for name in ("tool_call_id", "name") if name in fields})]
    elif kind is Kind.REASONING and "summary" in fields:  # It stands in for reasoning that the log does not have.
        summary = parse_text(fields.pop("summary"), "summary", separator="\n\n")
        parts = parse_parts(payload or summary, key, kind)
    elif payload is None:
        raise WorkerError(f'a part of "{key}" must look like {{"type": "text", "text": "…"}}')
    else:
        parts = parse_parts(payload, holder or key, text_is if kind is Kind.TEXT else kind)

    extras = {
        name: value
        for name, value in fields.items()
        if name in keys.MEDIA or keys.may_steer_loss(name, value) or keys.may_hold_content(name, value)
    }
    return [dataclasses.replace(part, switch=part.switch or switch, extras=part.extras | extras) for part in parts]


def _take_call(fields: dict[str, Any]) -> dict[str, Any]:
    """A part that is the call itself. Parquet has a null for arguments that are empty."""
    if "tool_call_id" in fields:
        fields["id"] = fields.pop("tool_call_id")
    names = ("id", "name", "arguments", "function")
    call: dict[str, Any] = {name: fields.pop(name) for name in names if name in fields}
    if "function" not in call and "args" not in fields and "parameters" not in fields:
        call.setdefault("arguments", {})
    return call
