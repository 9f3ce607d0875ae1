"""Turns conversations into samples with loss on the assistant's turns."""

import bisect
from collections.abc import Iterator
from dataclasses import dataclass

from gloam_worker.conversation import Conversation
from gloam_worker.errors import WorkerError
from gloam_worker.markers import Markers
from gloam_worker.notes import Note, Notes
from gloam_worker.options import LossOn, Options, ReasoningPolicy, SpelledMarkers
from gloam_worker.template import ChatTemplate
from gloam_worker.tokenizer import Tokenizer
from gloam_worker.turn_ends import learn_turn_ends
from gloam_worker.turns import Transcript, transcribe

NO_LOSS = -100


@dataclass(frozen=True)
class Sample:
    input_ids: list[int]
    labels: list[int]


class Labeler:
    def __init__(self, tokenizer: Tokenizer, options: Options) -> None:
        self._tokenizer = tokenizer
        self._options = options
        self._template = ChatTemplate.chosen(tokenizer, options)
        ends = learn_turn_ends(self._template, tokenizer)
        if ends is None:
            raise WorkerError(
                f"{self._template.name} fails on a simple chat or ends an answer with no special token, so gloam "
                'cannot place the loss; correct it, or use "input_ids" rows with "labels"'
            )
        self._ends = ends
        self._markers = Markers(self._template, tokenizer)

    def samples(self, conversation: Conversation, notes: Notes) -> list[Sample]:
        self._review(conversation, notes)
        taught = self._taught_turns(conversation)
        transcript = transcribe(conversation, self._template, self._ends)
        stripped = {turn.message for turn in transcript.turns if turn.lost_reasoning} & taught
        policy = self._options.earlier_reasoning
        if not stripped or policy is ReasoningPolicy.TEMPLATE:
            return [self._label(conversation, transcript, taught, notes)]
        if policy is ReasoningPolicy.MASK:
            notes.add(Note.MASKED_FOR_REASONING, count=len(stripped))
            return [self._label(conversation, transcript, taught - stripped, notes)]
        if policy is ReasoningPolicy.SPLIT:
            rounds = list(self._sample_each_round(conversation, taught, notes))
            notes.add(Note.SPLIT, count=len(rounds) > 1)
            return rounds
        raise WorkerError(
            f"{conversation.messages[min(stripped)].place}: the chat template drops this turn's reasoning even with "
            "clear_thinking=false, so --earlier-reasoning keep cannot work; choose split, mask or template"
        )

    def prompt_for(self, conversation: Conversation, message: int, notes: Notes) -> list[int]:
        """What a server would give the model, to have it write message number `message`."""
        self._review(conversation, notes)
        transcribe(conversation, self._template, self._ends)  # Refuses what the template would drop.
        context = conversation.first(message)
        text = self._template.render_prompt(context)
        return self._tokenizer.encode_chat(text, self._plain_places(context, text, is_prompt=True))[0]

    def _review(self, conversation: Conversation, notes: Notes) -> None:
        policy = self._options.spelled_markers
        for marker in self._markers.spelled_in(conversation):
            if policy is SpelledMarkers.ERROR:
                raise WorkerError(
                    f"a message spells the role marker {marker}; remove it, or use --spelled-markers text"
                )
            notes.add(Note.MARKERS_AS_TEXT if policy is SpelledMarkers.TEXT else Note.MARKERS_AS_TOKENS, marker)
        for name in self._template.unread(conversation.arguments):
            notes.add(Note.UNREAD_ARGUMENTS, name)
        for message in (conversation.messages[index] for index in conversation.answers()):
            if message.loss is False:
                notes.add(Note.SWITCHED_OFF)
            elif not (message.content.strip() or message.calls or message.reasoning):
                notes.add(Note.EMPTY_ANSWERS)

    def _taught_turns(self, conversation: Conversation) -> set[int]:
        answers = conversation.answers()
        questions = [index for index, message in enumerate(conversation.messages) if message.role == "user"]
        first = {
            LossOn.ALL_TURNS: 0,
            LossOn.LAST_ROUND: max((index for index in questions if index < answers[-1]), default=0),
            LossOn.LAST_TURN: answers[-1],
        }[self._options.loss_on]
        switches = {index: conversation.messages[index].loss for index in answers}
        return {index for index, switch in switches.items() if (index >= first if switch is None else switch)}

    def _sample_each_round(self, conversation: Conversation, taught: set[int], notes: Notes) -> Iterator[Sample]:
        """A round runs from one user message up to the next. Its sample holds the rounds before it, without loss."""
        roles = [message.role for message in conversation.messages]
        starts = [0, *(index for index, role in enumerate(roles) if role == "user")]
        for start, end in zip(starts, [*starts[1:], len(roles)], strict=True):
            if in_round := taught.intersection(range(start, end)):
                so_far = conversation.first(end)
                yield self._label(so_far, transcribe(so_far, self._template, self._ends), in_round, notes)

    def _plain_places(self, conversation: Conversation, text: str, *, is_prompt: bool = False) -> set[int]:
        if self._options.spelled_markers is SpelledMarkers.TEXT and self._markers.spelled_in(conversation):
            return self._markers.places(conversation, text, is_prompt=is_prompt)
        return set()

    def _label(self, conversation: Conversation, transcript: Transcript, taught: set[int], notes: Notes) -> Sample:
        ids, ranges = self._tokenizer.encode_chat(transcript.text, self._plain_places(conversation, transcript.text))
        labels = [NO_LOSS] * len(ids)
        closing_ids = [self._tokenizer.control_tokens[transcript.closing_token]] if transcript.closing_token else []
        closing_labels = [NO_LOSS] * len(closing_ids)
        for turn in (turn for turn in transcript.turns if turn.message in taught):
            # A token that straddles the start of a turn holds some of the answer, so it carries loss.
            first = bisect.bisect_right(ranges, turn.start, key=lambda characters: characters[1])
            last = bisect.bisect_left(ranges, turn.end, key=lambda characters: characters[0])
            labels[first:last] = ids[first:last]
            if turn is transcript.turns[-1]:
                closing_labels = closing_ids
            if turn.lost_reasoning:
                splitting = self._options.earlier_reasoning is ReasoningPolicy.SPLIT
                notes.add(Note.LOST_REASONING, "mask" if splitting else "keep, split or mask")
            if not turn.ended:
                notes.add(Note.UNENDED_CALLS)
        return Sample(ids + closing_ids, labels + closing_labels)
