"""Reads lists of messages and tools as OpenAI, ShareGPT, ms-swift and LLaMA-Factory spell them."""

import dataclasses
from typing import Any

from gloam_worker import strict_json
from gloam_worker.conversation import THINK_CLOSE, THINK_OPEN, Message, ToolCall
from gloam_worker.errors import WorkerError, located
from gloam_worker.spelling import plain, plain_fields

_CALL = "tool_call"  # A role that holds nothing but calls. They belong to the assistant's turn before it, if any.
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot"), "assistant"),
    **dict.fromkeys(("tool", "tool_response", "observation", "function", "function_response", "ipython"), "tool"),
    **dict.fromkeys(("tool_call", "function_call"), _CALL),
}
_KEYS = {
    "from": "role",
    "value": "content",
    **dict.fromkeys(("reasoning", "thinking"), "reasoning_content"),
    **dict.fromkeys(("weight", "train", "training", "loss_mask"), "loss"),
}
# Other trainers scale or mask a message by these keys. To pass over one would train on what the user ruled out.
_UNCLEAR_LOSS_KEYS = ("loss_scale", "loss_weight", "mask", "masked", "train_detail")


def parse_messages(messages: object, key: str) -> list[Message]:
    """`key` is where the row has them."""
    if isinstance(messages, str) and messages.lstrip().startswith("["):
        with located(key):
            messages = strict_json.parse(messages)
    if not isinstance(messages, list):
        raise WorkerError(f'"{key}" must be a list of objects with "role" and "content"')
    parsed: list[Message] = []
    for index, entry in enumerate(messages):
        with located(place := f"{key}[{index}]"):
            for message in (parse_message(part, place) for part in _without_pairs(entry)):
                if message.role == _CALL:
                    parsed.append(
                        _with_calls(parsed.pop(), message) if _ends_in_answer(parsed) else _as_answer(message)
                    )
                else:
                    parsed.append(message)
    return parsed


def _without_pairs(entry: object) -> list[object]:
    """ms-swift's ShareGPT rows hold a whole round in one object."""
    if isinstance(entry, dict) and entry.keys() == {"human", "assistant"}:
        return [{"role": role, "content": entry[role]} for role in ("human", "assistant")]
    return [entry]


def _ends_in_answer(messages: list[Message]) -> bool:
    return bool(messages) and messages[-1].role == "assistant"


def _as_answer(calls: Message) -> Message:
    return dataclasses.replace(calls, role="assistant")


def _with_calls(answer: Message, calls: Message) -> Message:
    switches = {answer.loss, calls.loss} - {None}
    if len(switches) > 1:
        raise WorkerError(f"this call is part of the turn in {answer.place}, but their loss switches differ")
    if calls.reasoning:
        raise WorkerError(f"this call is part of the turn in {answer.place}; move its reasoning there")
    return dataclasses.replace(
        answer, calls=answer.calls + calls.calls, extras=answer.extras | calls.extras, loss=next(iter(switches), None)
    )


def parse_message(message: object, place: str) -> Message:
    if not isinstance(message, dict):
        raise WorkerError('a message must be an object with "role" and "content"')
    fields = plain_fields(message, _KEYS)
    role = _parse_role(fields.pop("role", None))
    loss = _parse_loss(fields, role)
    has_content = "content" in fields or (role == "tool" and "content" in message)  # A tool may return null.
    calls = _parse_calls(fields.pop("tool_calls", [])) + _parse_calls(fields.pop("function_call", []))
    if role == _CALL:
        calls += _parse_calls(fields.pop("content", []))
    content = _parse_content(fields.pop("content", ""))
    reasoning = _parse_reasoning(fields.pop("reasoning_content", None), content)

    if role not in ("assistant", _CALL) and (reasoning or calls):
        raise WorkerError('only an assistant message can have "reasoning_content" or "tool_calls"')
    if role == "assistant" and content.lstrip().startswith(THINK_OPEN) and THINK_CLOSE not in content:
        raise WorkerError(f"the content opens a think block and never closes it; add {THINK_CLOSE}")
    if role == _CALL and not calls:
        raise WorkerError("there is no call in this message")
    if not (has_content or reasoning or calls):
        raise WorkerError('there is no "content"')
    return Message(role, content, reasoning, calls, fields, loss, place)


def _parse_role(role: object) -> str:
    if isinstance(role, str) and plain(role) in _ROLES:
        return _ROLES[plain(role)]
    found = 'there is no "role"' if role is None else f'"{role}" is not a role'
    raise WorkerError(f"{found}; the roles are system, user, assistant and tool")


def _parse_loss(fields: dict[str, Any], role: str) -> bool | None:
    for key in _UNCLEAR_LOSS_KEYS:
        if key in fields:
            raise WorkerError(f'"{key}" is not supported; switch a message with "loss": true or false')
    switch = fields.pop("loss", None)
    if switch not in (None, 0, 1):
        raise WorkerError(f"a message's loss is on or off, so it takes true, false, 1 or 0, and not {switch!r:.40}")
    if switch and role not in ("assistant", _CALL):
        raise WorkerError(f'only the assistant\'s turns can carry loss; remove the switch from this "{role}" message')
    return None if switch is None else bool(switch)


def _parse_content(content: object) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise WorkerError('"content" must be a string or a list of text parts')
    return "".join(map(_parse_part, content))


def _parse_part(part: object) -> str:
    match plain_fields(part, {}) if isinstance(part, dict) else part:
        case str(text):
            return text
        case {"type": str(kind)} if plain(kind) != "text":
            raise WorkerError(f'the content has a part of type "{kind}", and gloam trains on text only')
        case {"type": str(), "text": str(text)}:
            return text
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
    """One call or a list of them."""
    if not calls:
        return ()
    with located("the tool calls"):
        calls = strict_json.unwrap(calls)
    return tuple(map(_parse_call, calls if isinstance(calls, list) else [calls]))


def _parse_call(call: object) -> ToolCall:
    extras = plain_fields(call, {}) if isinstance(call, dict) else {}
    wrapped = extras.pop("function", None)  # Templates also take a call that is not wrapped in "function".
    function = plain_fields(wrapped, {}) if isinstance(wrapped, dict) else extras
    if not (_has_name(function) and "arguments" in function):
        raise WorkerError('a tool call must look like {"function": {"name": "…", "arguments": {…}}}')
    name, arguments = function.pop("name"), function.pop("arguments")
    with located(f'the arguments of "{name}"'):
        arguments = {} if arguments == "" else strict_json.unwrap(arguments)  # Servers send "" for none.
        if not isinstance(arguments, dict):
            raise WorkerError("expected a JSON object, or a string that holds one")
    return ToolCall(name, arguments, extras)


def parse_tools(tools: object) -> tuple[dict[str, Any], ...]:
    """They are printed as they are, so their keys keep their spelling."""
    with located("tools"):
        tools = [] if tools == "" else strict_json.unwrap(tools)
        listed: list[Any] = list(map(strict_json.unwrap, tools)) if isinstance(tools, list) else [None]
        if not all(isinstance(tool, dict) and _has_name(tool.get("function", tool)) for tool in listed):
            raise WorkerError('expected a list of objects like {"type": "function", "function": {"name": "…", …}}')
    return tuple(listed)


def _has_name(function: object) -> bool:
    return isinstance(function, dict) and isinstance(name := function.get("name"), str) and name.strip() != ""
