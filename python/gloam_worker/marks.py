"""Traces where a template puts each piece of a conversation.

Every piece of text gets a numbered mark at both ends, and the template renders the marked conversation. A mark that
comes out gives its piece's exact place, whatever the piece says; one that does not shows that the piece was dropped.
"""

import collections
import dataclasses
import enum
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from gloam_worker.conversation import THINK_CLOSE, THINK_OPEN, Conversation, Message, Stretch, ToolCall
from gloam_worker.errors import WorkerError
from gloam_worker.template import ChatTemplate

# Letters and digits only, so that a mark survives JSON and HTML escaping; and too odd to occur in data.
_MARK_EDGE = "gloam5c1e9b7d"
_MARK = re.compile(rf"{_MARK_EDGE}(\d+){_MARK_EDGE}")
_THINK_TAG = re.compile(f"({THINK_OPEN}|{THINK_CLOSE})")


class Part(enum.Enum):
    CONTENT = "content"
    REASONING = "reasoning"
    CALL = "tool calls"
    TOOL = "tools"


@dataclass(frozen=True)
class Piece:
    part: Part
    message: int | None  # Its index in the conversation. A tool's definition belongs to no message.
    source: Stretch | None = None  # Where the message has it, if it is content or reasoning.


@dataclass(frozen=True)
class Mark:
    position: int  # In the text without marks.
    message: int | None


class Trace:
    """A conversation as a template renders it, with the place of every message in that text.

    Refuses a conversation of which the template drops anything but reasoning.
    """

    def __init__(self, template: ChatTemplate, conversation: Conversation) -> None:
        self._template = template
        marker = _Marker()
        self._marked = marker.mark_conversation(conversation)

        self.text = template.render(conversation)
        fragments = _MARK.split(template.render(self._marked))
        texts, numbers = fragments[::2], [int(number) for number in fragments[1::2]]
        if "".join(texts) != self.text:
            raise WorkerError("the chat template rewrites these messages, so gloam cannot tell which text is whose")

        self.marks: list[Mark] = []
        self._pieces = marker.pieces
        self._positions: dict[int, list[int]] = collections.defaultdict(list)  # Of each piece's marks.
        position = 0
        for text, number in zip(texts[:-1], numbers, strict=True):
            position += len(text)
            self.marks.append(Mark(position, marker.pieces[number].message))
            self._positions[number].append(position)

        dropped = [piece for number, piece in enumerate(marker.pieces) if len(self._positions[number]) < 2]
        for piece in dropped:
            if piece.part is not Part.REASONING:
                raise WorkerError(_describe_dropped(piece, conversation) + template.hint)
        self.messages_that_lost_reasoning = {piece.message for piece in dropped}

    def locate(self, message: int, stretch: Stretch) -> Iterator[tuple[int, int]]:
        """The ranges of `text` that show this stretch of a message."""
        for number, piece in enumerate(self._pieces):
            source, ends = piece.source, self._positions[number]
            if piece.message != message or not source or source.in_reasoning != stretch.in_reasoning or len(ends) < 2:
                continue
            if ends[-1] - ends[0] != source.end - source.start:
                raise WorkerError("the chat template rewrites this message, so gloam cannot switch off a part of it")
            start, end = max(source.start, stretch.start), min(source.end, stretch.end)
            if start < end:
                yield ends[0] + start - source.start, ends[0] + end - source.start

    def prompt_ending(self, message: int) -> str:
        """What the template writes after the last piece, in the prompt that asks for message number `message`."""
        ending: str = _MARK.split(self._template.render_prompt(self._marked.first(message)))[-1]
        return ending

    def ending_as_last(self, message: int, times_called: int) -> str:
        """What the template writes after the last piece, if the conversation ends with message number `message`.

        That makes its calls `times_called` times over.
        """
        *before, last = self._marked.messages[: message + 1]
        messages = (*before, dataclasses.replace(last, calls=last.calls * times_called))
        ending: str = _MARK.split(self._template.render(dataclasses.replace(self._marked, messages=messages)))[-1]
        return ending


def _describe_dropped(piece: Piece, conversation: Conversation) -> str:
    if piece.message is None:
        return 'the chat template does not print all of "tools"; describe them in a system message instead'
    message = conversation.messages[piece.message]
    return (
        f"{message.place}: the chat template drops some or all of the {piece.part.value} of this {message.role} "
        "message; rewrite the row, or give a --chat-template that prints it"
    )


class _Marker:
    """Marks a conversation. A mark's number is its piece's index in `pieces`."""

    def __init__(self) -> None:
        self.pieces: list[Piece] = []

    def mark_conversation(self, conversation: Conversation) -> Conversation:
        messages = tuple(self._mark_message(message, index) for index, message in enumerate(conversation.messages))
        return Conversation(messages, tuple(map(self._mark_tool, conversation.tools)), conversation.arguments)

    def _mark_message(self, message: Message, index: int) -> Message:
        thought = Piece(Part.REASONING, index, Stretch(True, 0, 0))
        reasoning = message.reasoning and self._mark_unless_blank(message.reasoning, thought)
        calls = tuple(self._mark_call(call, Piece(Part.CALL, index)) for call in message.calls)
        return dataclasses.replace(
            message, content=self._mark_content(message, index), reasoning=reasoning, calls=calls
        )

    def _mark_content(self, message: Message, index: int) -> str:
        # Templates cut an answer at its think tags and may drop any of the parts, so each is a piece of its own.
        may_hold_reasoning = message.role == "assistant" and message.reasoning is None
        *leading, last = _THINK_TAG.split(message.content) if may_hold_reasoning else [message.content]
        reasoning_at = leading.index(THINK_CLOSE) - 1 if THINK_CLOSE in leading else None
        starts = [0, *itertools.accumulate(map(len, leading))]
        for at in range(0, len(leading), 2):  # The odd places hold the tags.
            part = Part.REASONING if at == reasoning_at else Part.CONTENT
            leading[at] = self._mark_unless_blank(leading[at], Piece(part, index, Stretch(False, starts[at], 0)))
        # Every message needs a mark, even an empty one. But beside calls, templates test whether there is content.
        mark = self._mark_unless_blank if message.calls else self._mark
        return "".join(leading) + mark(last, Piece(Part.CONTENT, index, Stretch(False, starts[-1], 0)))

    def _mark_call(self, call: ToolCall, piece: Piece) -> ToolCall:
        return ToolCall(self._mark(call.name, piece), self._mark_values(call.arguments, piece), call.extras)

    def _mark_values(self, value: Any, piece: Piece) -> Any:
        match value:
            case str():
                return self._mark_unless_blank(value, piece)
            case list():
                return [self._mark_values(item, piece) for item in value]
            case dict():
                return {key: self._mark_values(item, piece) for key, item in value.items()}
            case _:
                return value

    def _mark_tool(self, tool: dict[str, Any]) -> dict[str, Any]:
        function: dict[str, Any] = tool.get("function", tool)
        marked = function | {"name": self._mark(function["name"], Piece(Part.TOOL, None))}
        return tool | {"function": marked} if "function" in tool else marked

    def _mark_unless_blank(self, text: str, piece: Piece) -> str:
        return self._mark(text, piece) if text.strip() else text

    def _mark(self, text: str, piece: Piece) -> str:
        """The marks go inside any outer white space, so that a template which trims the text still can."""
        mark = f"{_MARK_EDGE}{len(self.pieces)}{_MARK_EDGE}"
        start = len(text) - len(text.lstrip())
        end = start + len(text.strip())
        if whole := piece.source:  # So far it says only where `text` starts.
            piece = Piece(
                piece.part, piece.message, Stretch(whole.in_reasoning, whole.start + start, whole.start + end)
            )
        self.pieces.append(piece)
        return f"{text[:start]}{mark}{text[start:end]}{mark}{text[end:]}"
