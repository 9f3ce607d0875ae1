"""A conversation, in the one form that every layout of row is brought into."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

THINK_OPEN = "<think>"
THINK_CLOSE = "</think>"


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    extras: dict[str, Any] = field(default_factory=dict)  # Such as `id`; the template gets them as they came.


@dataclass(frozen=True)
class Stretch:
    """Characters of a message's reasoning or content, from `start` up to `end`."""

    in_reasoning: bool
    start: int
    end: int


@dataclass(frozen=True)
class Message:
    role: str  # system, user, assistant or tool
    content: str
    reasoning: str | None = None  # From `reasoning_content`. A think block inside `content` stays there.
    calls: tuple[ToolCall, ...] = ()
    extras: dict[str, Any] = field(default_factory=dict)  # Such as `tool_call_id`.
    loss: bool | None = None  # The row's own switch.
    place: str = "a message"  # Where the row has it, such as `messages[2]`.
    muted: tuple[Stretch, ...] = ()  # Parts of it that are switched off.
    weight: float = 1.0  # Multiplies the terms of its tokens that carry loss.


@dataclass(frozen=True)
class Conversation:
    messages: tuple[Message, ...]
    tools: tuple[dict[str, Any], ...] = ()
    arguments: dict[str, Any] = field(default_factory=dict)  # The row's own variables for the template.

    def first(self, count: int) -> "Conversation":
        return dataclasses.replace(self, messages=self.messages[:count])

    def answers(self) -> list[int]:
        """The indices of the assistant's turns."""
        return [index for index, message in enumerate(self.messages) if message.role == "assistant"]
