"""A `messages` row, checked and brought into one form."""

from dataclasses import dataclass, field
from typing import Any

from gloam.worker import strict_json
from gloam.worker.errors import WorkerError, located

THINK_OPEN = "<think>"
THINK_CLOSE = "</think>"

_ROLES = ("system", "user", "assistant", "tool")
# Other trainers weight or mask a message by these keys. To pass over one would train on what the user ruled out.
_LOSS_KEYS = {"weight", "loss", "loss_mask", "loss_scale", "loss_weight", "mask", "masked", "train", "training"}
# Other formats keep part of an answer under these keys, where no template of this family looks.
_FOREIGN_KEYS = {"reasoning": "reasoning_content", "thinking": "reasoning_content", "function_call": "tool_calls"}


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    extras: dict[str, Any] = field(default_factory=dict)  # Such as `id`; the template gets them as they came.


@dataclass(frozen=True)
class Message:
    role: str
    content: str
    reasoning: str | None = None  # From `reasoning_content`. A think block inside `content` stays there.
    calls: tuple[ToolCall, ...] = ()
    extras: dict[str, Any] = field(default_factory=dict)  # Such as `tool_call_id`.


@dataclass(frozen=True)
class Conversation:
    messages: tuple[Message, ...]
    tools: tuple[dict[str, Any], ...] = ()

    def first(self, count: int) -> "Conversation":
        return Conversation(self.messages[:count], self.tools)


def parse_conversation(messages: object, tools: object) -> Conversation:
    if not isinstance(messages, list):
        raise WorkerError('"messages" must be a list of objects with "role" and "content"')
    parsed = []
    for index, message in enumerate(messages):
        with located(f"messages[{index}]"):
            parsed.append(_parse_message(message))
    if not any(message.role == "assistant" for message in parsed):
        raise WorkerError("the conversation has no assistant turn, so it has nothing to teach")
    with located("tools"):
        return Conversation(tuple(parsed), _parse_tools(tools))


def _parse_message(message: object) -> Message:
    if not isinstance(message, dict):
        raise WorkerError('a message must be an object with "role" and "content"')
    fields = strict_json.without_nulls(message)
    role = fields.pop("role", None)
    if role not in _ROLES:
        found = 'there is no "role"' if role is None else f'"{role}" is not a role'
        raise WorkerError(f"{found}; the roles are {', '.join(_ROLES)}")
    _refuse_unsupported_keys(fields)

    content = _parse_content(fields.pop("content", ""))
    reasoning = _parse_reasoning(fields.pop("reasoning_content", None), content)
    calls = _parse_calls(fields.pop("tool_calls", []))
    if role != "assistant" and (reasoning or calls):
        raise WorkerError('only an assistant message can have "reasoning_content" or "tool_calls"')
    if role == "assistant" and content.lstrip().startswith(THINK_OPEN) and THINK_CLOSE not in content:
        raise WorkerError(f"the content opens a think block and never closes it; add {THINK_CLOSE}")
    tool_returned_null = role == "tool" and "content" in message
    if message.get("content") is None and not (reasoning or calls or tool_returned_null):
        raise WorkerError('there is no "content"')
    return Message(role, content, reasoning, calls, extras=fields)


def _refuse_unsupported_keys(fields: dict[str, Any]) -> None:
    for key, value in fields.items():
        if key in _LOSS_KEYS:
            raise WorkerError(
                f'"{key}" is not supported, as every assistant turn carries loss; '
                'remove it, or write the row as "input_ids" and "labels"'
            )
        if key in _FOREIGN_KEYS and value:
            raise WorkerError(f'"{key}" would be lost; give it as "{_FOREIGN_KEYS[key]}"')


def _parse_content(content: object) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise WorkerError('"content" must be a string or a list of text parts')
    return "".join(map(_parse_part, content))


def _parse_part(part: object) -> str:
    match part:
        case str(text) | {"type": "text", "text": str(text)}:
            return text
        case {"type": str(kind)} if kind != "text":
            raise WorkerError(f'the content has a part of type "{kind}", and gloam trains on text only')
        case _:
            raise WorkerError('a part of "content" must look like {"type": "text", "text": "…"}')


def _parse_reasoning(reasoning: object, content: str) -> str | None:
    if reasoning is None:
        return None
    if not isinstance(reasoning, str):
        raise WorkerError('"reasoning_content" must be a string')
    if not content.lstrip().startswith(THINK_OPEN):
        return reasoning
    if reasoning.strip():
        raise WorkerError('there is both "reasoning_content" and a think block in the content; keep one')
    return None  # Given even a blank string, templates write a think block of their own before the content's.


def _parse_calls(calls: object) -> tuple[ToolCall, ...]:
    if not isinstance(calls, list):
        raise WorkerError('"tool_calls" must be a list')
    return tuple(map(_parse_call, calls))


def _parse_call(call: object) -> ToolCall:
    extras = strict_json.without_nulls(call) if isinstance(call, dict) else {}
    function = extras.pop("function", extras)  # Templates also take a call that is not wrapped in "function".
    if not (_has_name(function) and "arguments" in function):
        raise WorkerError('a tool call must look like {"function": {"name": "…", "arguments": {…}}}')
    name, arguments = function.pop("name"), function.pop("arguments")
    with located(f'the arguments of "{name}"'):
        if isinstance(arguments, str):
            arguments = strict_json.parse(arguments)
        if not isinstance(arguments, dict):
            raise WorkerError("expected a JSON object, or a string that holds one")
    return ToolCall(name, arguments, extras)


def _parse_tools(tools: object) -> tuple[dict[str, Any], ...]:
    if isinstance(tools, str):
        tools = strict_json.parse(tools)
    if not isinstance(tools, list) or not all(map(_is_tool, tools)):
        raise WorkerError('expected a list of objects like {"type": "function", "function": {"name": "…", …}}')
    return tuple(tools)


def _is_tool(tool: object) -> bool:
    return isinstance(tool, dict) and _has_name(tool.get("function", tool))


def _has_name(function: object) -> bool:
    return isinstance(function, dict) and isinstance(name := function.get("name"), str) and name.strip() != ""
