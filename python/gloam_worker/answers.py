"""From an answer's tokens to its text, and to the assistant's message that the text spells."""

import functools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gloam_worker import replies
from gloam_worker.call_syntax import CallSyntax, learn_call_syntax
from gloam_worker.conversation import THINK_CLOSE, THINK_OPEN, Message, ToolCall
from gloam_worker.options import Options
from gloam_worker.replies import Replies
from gloam_worker.template import ChatTemplate, spell_message
from gloam_worker.tokenizer import has_tokenizer, load_tokenizer
from gloam_worker.tools import name_of, parse_calls
from gloam_worker.turn_ends import learn_turn_ends

UNREADABLE = "gloam cannot read tool calls as this chat template writes them, so they stay text and are not compared"


@dataclass(frozen=True)
class TurnReader:
    """Looks for calls only where a row has tools, or expects calls."""

    model: Path
    options: dict[str, Any]
    tools: Sequence[dict[str, Any]]
    expected: Sequence[ToolCall]

    @property
    def misses_calls(self) -> bool:
        return bool(self.tools or self.expected) and self._syntax is None

    def read(self, text: str, is_open: bool) -> Message:
        """`is_open` says that the prompt has opened a think block."""
        reasoning, content = split_reasoning(text, is_open=is_open)
        content, calls = self._syntax.parse(content, self._is_string) if self._syntax else (content, [])
        return Message("assistant", content, reasoning, tuple(calls))

    @functools.cached_property
    def _syntax(self) -> CallSyntax | None:
        return _call_syntax(self.model, json.dumps(self.options)) if self.tools or self.expected else None

    def _is_string(self, name: str, key: str) -> bool:
        given = (call.arguments.get(key) for call in self.expected if call.name == name)
        declared = (_declared_type(tool, key) for tool in self.tools if name_of(tool) == name)
        return any(isinstance(value, str) for value in given) or "string" in declared


def read_text(model: Path, ids: list[int]) -> Replies:
    yield replies.result(text=load_tokenizer(model).decode(ids) if has_tokenizer(model) else None)


def read_turn(
    model: Path,
    options: dict[str, Any],
    ids: list[int],
    after: list[int],
    tools: list[dict[str, Any]],
    reference: dict[str, Any] | None,
) -> Replies:
    """`after` is the end of the prompt, and `reference` the turn that the row has in this place."""
    tokenizer = load_tokenizer(model)
    text = tokenizer.decode(ids)
    expected = parse_calls(reference.get("tool_calls") if reference else None)
    reader = TurnReader(model, options, tools, expected)
    message = reader.read(text, opens_reasoning(tokenizer.decode(after)))
    comparison = {}
    if reader.misses_calls:
        yield replies.note(UNREADABLE)
    elif reference and (message.calls or expected):
        comparison = {"matching_calls": count_matches(message.calls, expected)}
    yield replies.result(text=text, message=spell_message(message), **comparison)


def opens_reasoning(prompt: str) -> bool:
    return prompt.rstrip().endswith(THINK_OPEN)


def split_reasoning(text: str, *, is_open: bool) -> tuple[str | None, str]:
    if not (is_open or text.lstrip().startswith(THINK_OPEN)):
        return None, text
    reasoning, _, content = text.lstrip().removeprefix(THINK_OPEN).partition(THINK_CLOSE)
    return reasoning.strip() or None, content.lstrip()


@functools.lru_cache(maxsize=1)
def _call_syntax(model: Path, options: str) -> CallSyntax | None:
    template = ChatTemplate.chosen(load_tokenizer(model), Options.read(json.loads(options)))
    return learn_call_syntax(template, learn_turn_ends(template, load_tokenizer(model)))


def _declared_type(tool: dict[str, Any], key: str) -> object:
    found: object = tool.get("function", tool)
    for step in ("parameters", "properties", key, "type"):
        found = found.get(step) if isinstance(found, dict) else None
    return found


def count_matches(calls: Sequence[ToolCall], expected: Sequence[ToolCall]) -> int:
    """In any order, and each expected call at most once."""
    unmatched = [(call.name, call.arguments) for call in expected]
    for call in calls:
        if (call.name, call.arguments) in unmatched:
            unmatched.remove((call.name, call.arguments))
    return len(expected) - len(unmatched)
