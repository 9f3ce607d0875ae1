"""Turns conversations into samples with loss on the assistant's turns."""

import bisect
import enum
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from gloam.worker.conversation import Conversation
from gloam.worker.errors import WorkerError
from gloam.worker.replies import counted
from gloam.worker.template import ChatTemplate
from gloam.worker.tokenizer import Tokenizer
from gloam.worker.turn_ends import learn_turn_ends
from gloam.worker.turns import Transcript, Turn, transcribe

NO_LOSS = -100


@dataclass(frozen=True)
class Sample:
    input_ids: list[int]
    labels: list[int]


class ReasoningPolicy(enum.StrEnum):
    """What to do about a turn whose reasoning the template drops: the values of `--earlier-reasoning`."""

    TEMPLATE = "template"
    KEEP = "keep"
    MASK = "mask"
    SPLIT = "split"

    @classmethod
    def named(cls, name: str) -> "ReasoningPolicy":
        try:
            return cls(name)
        except ValueError as error:
            raise WorkerError(f'--earlier-reasoning must be one of {", ".join(cls)}, not "{name}"') from error


class Labeler:
    """Labels the conversations of one dataset, and counts what the user should hear about."""

    def __init__(self, tokenizer: Tokenizer, policy: ReasoningPolicy) -> None:
        if not tokenizer.has_chat_template:
            raise WorkerError(
                f'{tokenizer.folder} has no chat template; add a chat_template.jinja there, or use "text" rows'
            )
        options = {"clear_thinking": False} if policy is ReasoningPolicy.KEEP else {}
        self._tokenizer = tokenizer
        self._policy = policy
        self._template = ChatTemplate(tokenizer, **options)
        ends = learn_turn_ends(self._template, tokenizer)
        if ends is None:
            raise WorkerError(
                f"the chat template of {tokenizer.folder} fails on a simple chat or ends an answer with no special "
                'token, so gloam cannot place the loss; correct it, or use "input_ids" rows with "labels"'
            )
        self._ends = ends
        self._turns_without_reasoning = 0
        self._masked_turns = 0
        self._split_conversations = 0

    def samples(self, conversation: Conversation) -> Iterator[Sample]:
        transcript = transcribe(conversation, self._template, self._ends)
        stripped = [turn for turn in transcript.turns if turn.lost_reasoning]
        if not stripped or self._policy is ReasoningPolicy.TEMPLATE:
            yield self._label(transcript, transcript.turns)
        elif self._policy is ReasoningPolicy.MASK:
            self._masked_turns += len(stripped)
            yield self._label(transcript, [turn for turn in transcript.turns if not turn.lost_reasoning])
        elif self._policy is ReasoningPolicy.SPLIT:
            rounds = list(self._sample_each_round(conversation))
            self._split_conversations += len(rounds) > 1
            yield from rounds
        else:
            raise WorkerError(
                f"messages[{stripped[0].message}]: the chat template drops this turn's reasoning even with "
                "clear_thinking=false, so --earlier-reasoning keep cannot work; choose split, mask or template"
            )

    def notes(self) -> Iterator[str]:
        if self._split_conversations:
            conversations = counted(self._split_conversations, "conversation")
            yield f"split {conversations} with earlier reasoning into one sample a round"
        if self._masked_turns:
            turns = counted(self._masked_turns, "assistant turn")
            yield f"no loss on {turns} whose reasoning the chat template drops"
        if self._turns_without_reasoning:
            turns = counted(self._turns_without_reasoning, "assistant turn")
            choices = "mask" if self._policy is ReasoningPolicy.SPLIT else "keep, split or mask"
            yield (
                f"the chat template drops the reasoning of {turns}, so the model learns to answer there without it; "
                f"--earlier-reasoning {choices} changes that"
            )

    def _sample_each_round(self, conversation: Conversation) -> Iterator[Sample]:
        """A round runs from one user message up to the next. Its sample holds the rounds before it, without loss."""
        roles = [message.role for message in conversation.messages]
        starts = [0, *(index for index, role in enumerate(roles) if role == "user")]
        for start, end in zip(starts, [*starts[1:], len(roles)], strict=True):
            if "assistant" in roles[start:end]:
                transcript = transcribe(conversation.first(end), self._template, self._ends)
                yield self._label(transcript, [turn for turn in transcript.turns if turn.message >= start])

    def _label(self, transcript: Transcript, turns: Iterable[Turn]) -> Sample:
        ids, ranges = self._tokenizer.encode_chat(transcript.text)
        labels = [NO_LOSS] * len(ids)
        closing_ids = [self._tokenizer.control_tokens[transcript.closing_token]] if transcript.closing_token else []
        closing_labels = [NO_LOSS] * len(closing_ids)
        for turn in turns:
            # A token that straddles the start of a turn holds some of the answer, so it carries loss.
            first = bisect.bisect_right(ranges, turn.start, key=lambda characters: characters[1])
            last = bisect.bisect_left(ranges, turn.end, key=lambda characters: characters[0])
            labels[first:last] = ids[first:last]
            if turn is transcript.turns[-1]:
                closing_labels = closing_ids
            self._turns_without_reasoning += turn.lost_reasoning
        return Sample(ids + closing_ids, labels + closing_labels)
