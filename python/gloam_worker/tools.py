"""Reads tools and calls of them, as OpenAI, Anthropic and other trainers spell them."""

import json
from typing import Any

from gloam_worker import cells, strict_json
from gloam_worker.conversation import ToolCall
from gloam_worker.errors import WorkerError, located
from gloam_worker.spelling import plain_fields


def parse_calls(calls: object) -> tuple[ToolCall, ...]:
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
        json.dumps(arguments, default=_refuse_typed)
    return ToolCall(name, arguments, extras)


def _refuse_typed(value: object) -> None:
    """Arrow takes a string such as 2024-05-01 for a time, and forgets how it was spelled."""
    raise WorkerError(
        f"the file has {value!s:.40} as a {type(value).__name__}, which JSON does not have; save the arguments as a "
        "string of JSON"
    )


def parse_tools(tools: object) -> tuple[dict[str, Any], ...]:
    with located("tools"):
        tools = [] if tools == "" else cells.unwrap(tools)
        listed: list[Any] = list(map(strict_json.unwrap, tools)) if isinstance(tools, list) else [tools]
        if not all(isinstance(tool, dict) and _has_name(tool.get("function", tool)) for tool in listed):
            raise WorkerError('expected a list of objects like {"type": "function", "function": {"name": "…", …}}')
        return tuple(map(_as_served, listed))


def name_of(tool: dict[str, Any]) -> str:
    name: str = tool.get("function", tool)["name"]
    return name


def _as_served(tool: dict[str, Any]) -> dict[str, Any]:
    """As a server hands it to the template. It is printed as it is, so its keys keep their spelling and order."""
    if "function" in tool:
        return tool | {"function": _with_schema(tool["function"])}
    if "input_schema" not in tool and tool.get("type") != "function":
        return _with_schema(tool)
    # Anthropic's form, or that of OpenAI's Responses.
    kept = ((key, value) for key, value in tool.items() if key not in ("type", "cache_control"))
    function = {"parameters" if key == "input_schema" else key: value for key, value in kept}
    return {"type": "function", "function": _with_schema(function)}


def _with_schema(function: dict[str, Any]) -> dict[str, Any]:
    """Axolotl has its users save the schema as a string."""
    schema = function.get("parameters")
    is_json = isinstance(schema, str) and schema.lstrip().startswith("{")
    return function | {"parameters": strict_json.unwrap(schema)} if is_json else function


def _has_name(function: object) -> bool:
    return isinstance(function, dict) and isinstance(name := function.get("name"), str) and name.strip() != ""
