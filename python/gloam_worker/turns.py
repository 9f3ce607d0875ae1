"""Finds the characters of a rendered conversation that the assistant writes.

A turn starts where the prompt for it would stop, and runs through the first end token after its last piece of text.
Both are looked for only between pieces, in text that the template wrote, so nothing a message says can mislead them.
"""

import itertools
import re
from dataclasses import dataclass

from gloam_worker.conversation import THINK_CLOSE, THINK_OPEN, Conversation
from gloam_worker.errors import WorkerError, located
from gloam_worker.marks import Trace
from gloam_worker.template import ChatTemplate
from gloam_worker.turn_ends import TurnEnds

_TRAILING_THINK_TAGS = re.compile(rf"(?:(?:{THINK_OPEN}|{THINK_CLOSE})\s*)*\Z")
_EMPTY_THINK_BLOCK = re.compile(rf"\s*(?:{THINK_OPEN}\s*)?{THINK_CLOSE}\s*")


@dataclass(frozen=True)
class Turn:
    message: int
    start: int  # The characters from `start` up to `end` carry loss.
    end: int
    muted: list[tuple[int, int]]  # But not these.
    closing: str  # Ends the turn where the template leaves it open. It belongs at `end`, and is not in the text.
    lost_reasoning: bool


@dataclass(frozen=True)
class Transcript:
    text: str
    turns: list[Turn]


@dataclass(frozen=True)
class _Extent:
    """Where a message's pieces lie. The template's own text is in [before, first) and in [last, after)."""

    message: int | None
    before: int
    first: int
    last: int
    after: int


def transcribe(conversation: Conversation, template: ChatTemplate, ends: TurnEnds) -> Transcript:
    trace = Trace(template, conversation)
    answers = conversation.answers()
    extents = [extent for extent in _extents(trace) if extent.message in answers]
    if [extent.message for extent in extents] != answers:
        raise WorkerError("the chat template repeats or reorders assistant turns, so gloam cannot place the loss")

    turns = []
    # Turns that the template leads into alike have like prompts. Rendering each would be quadratic in a long trace.
    prompt_endings: dict[str, str] = {}
    for index, extent in zip(answers, extents, strict=True):
        message = conversation.messages[index]
        with located(message.place):
            lead_in = trace.text[extent.before : extent.first]
            if lead_in not in prompt_endings:
                prompt_endings[lead_in] = trace.prompt_ending(index)
            start = extent.before + _length_before_loss(lead_in, prompt_endings[lead_in])
            lead_out = trace.text[extent.last : extent.after]
            if ends.left_open and index == len(conversation.messages) - 1:
                ending, closing = len(lead_out), ends.after_calls if message.calls else ends.after_answer
            elif (length := _length_through_end(lead_out, ends)) is not None:
                ending, closing = length, ""
            else:
                ending, closing = _end_of_open_calls(lead_out, trace, index, ends)
            muted = [place for stretch in message.muted for place in trace.locate(index, stretch)]
        lost_reasoning = index in trace.messages_that_lost_reasoning
        turns.append(Turn(index, start, extent.last + ending, muted, closing, lost_reasoning))
    return Transcript(trace.text, turns)


def _extents(trace: Trace) -> list[_Extent]:
    runs = [list(run) for _, run in itertools.groupby(trace.marks, key=lambda mark: mark.message)]
    befores = [0, *(run[-1].position for run in runs[:-1])]
    afters = [*(run[0].position for run in runs[1:]), len(trace.text)]
    return [
        _Extent(run[0].message, before, run[0].position, run[-1].position, after)
        for run, before, after in zip(runs, befores, afters, strict=True)
    ]


def _length_before_loss(lead_in: str, prompt_ending: str) -> int:
    """How much of the text that leads into a turn is not the model's to write."""
    # A prompt's think tags depend on the mode that it asks for, so only what precedes them must match the turn.
    header = _TRAILING_THINK_TAGS.sub("", prompt_ending)
    if not lead_in.startswith(header):
        raise WorkerError(
            f"the chat template leads into this turn with {lead_in[-80:]!r} but would prompt for it with "
            f"{header[-80:]!r}, so gloam cannot tell where it starts; change the order of roles or drop the row"
        )
    if empty_block := _EMPTY_THINK_BLOCK.match(lead_in, len(header)):
        return empty_block.end()
    supplied = (prompt_ending, header + THINK_OPEN, header)
    return next(len(prefix) for prefix in supplied if lead_in.startswith(prefix) and prompt_ending.startswith(prefix))


def _length_through_end(lead_out: str, ends: TurnEnds) -> int | None:
    token = min((token for token in ends.tokens if token in lead_out), key=lead_out.index, default=None)
    return None if token is None else lead_out.index(token) + len(token)


def _end_of_open_calls(lead_out: str, trace: Trace, message: int, ends: TurnEnds) -> tuple[int, str]:
    """DeepSeek-V3's template ends a turn of several calls, but not a turn of one, which is given the same end.

    Returns how much of `lead_out` belongs to the turn, and what it lacks.
    """
    once, twice = (trace.ending_as_last(message, times) for times in (1, 2))
    if lead_out.startswith(once) and twice.startswith(once) and (length := _length_through_end(twice, ends)):
        return len(once), twice[len(once) : length]
    raise WorkerError(
        "the chat template writes no end token after this turn, so the model could not learn to stop; "
        "drop the row, or correct the template"
    )
