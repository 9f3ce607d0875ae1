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
    lost_reasoning: bool
    ended: bool  # By an end token.


@dataclass(frozen=True)
class Transcript:
    text: str
    turns: list[Turn]
    closing_token: str | None  # Ends the last turn where the template leaves it open. It is not in `text`.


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

    last_message = conversation.messages[-1]
    closing_token = None
    if ends.left_open and last_message.role == "assistant":
        closing_token = ends.after_calls if last_message.calls else ends.after_answer

    turns = []
    # Turns that the template leads into alike have like prompts. Rendering each would be quadratic in a long trace.
    prompt_endings: dict[str, str] = {}
    for message, extent in zip(answers, extents, strict=True):
        with located(conversation.messages[message].place):
            lead_in = trace.text[extent.before : extent.first]
            if lead_in not in prompt_endings:
                prompt_endings[lead_in] = trace.prompt_ending(message)
            start = extent.before + _length_before_loss(lead_in, prompt_endings[lead_in])
            is_open = closing_token is not None and message == answers[-1]
            lead_out = trace.text[extent.last : extent.after]
            ending = len(lead_out) if is_open else _length_through_end(lead_out, ends)
            ended = ending is not None
            if ending is None:
                ending = _length_of_unended_calls(lead_out, trace, conversation, message)
        turns.append(Turn(message, start, extent.last + ending, message in trace.messages_that_lost_reasoning, ended))
    return Transcript(trace.text, turns, closing_token)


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


def _length_of_unended_calls(lead_out: str, trace: Trace, conversation: Conversation, message: int) -> int:
    """DeepSeek-V3's template ends a turn of several calls, but not a turn of one. That turn is taught as it stands."""
    if conversation.messages[message].calls and lead_out.startswith(ending := trace.ending_as_last(message)):
        return len(ending)
    raise WorkerError(
        "the chat template writes no end token after this turn, so the model could not learn to stop; "
        "drop the row, or correct the template"
    )
