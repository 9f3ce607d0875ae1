"""Turns conversations into samples with loss on the assistant's turns."""

import bisect
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

from gloam_worker import keys
from gloam_worker.conversation import Conversation, Message
from gloam_worker.errors import SetupError, WorkerError
from gloam_worker.markers import Markers
from gloam_worker.notes import Note, Notes
from gloam_worker.options import LossOn, Options, ReasoningPolicy, SpelledMarkers
from gloam_worker.template import ChatTemplate
from gloam_worker.tokenizer import Ranges, Tokenizer, load_tokenizer
from gloam_worker.turn_ends import learn_turn_ends
from gloam_worker.turns import Transcript, transcribe
from gloam_worker.weights import NO_LOSS, weighted_sample

EMPTY_ANSWER = "the answer is empty, which would teach the model to say nothing; fill it in, or use --bad-rows skip"

Sample: TypeAlias = dict[str, Any]  # `input_ids`, `labels` and perhaps `weights`, as a reply has them.


class Labeler:
    def __init__(self, tokenizer: Tokenizer, options: Options) -> None:
        self._tokenizer = tokenizer
        self._options = options
        self._template = ChatTemplate.chosen(tokenizer, options)
        ends = learn_turn_ends(self._template, tokenizer)
        if ends is None:
            answer = Message("assistant", "trial-answer")
            text = self._template.render(Conversation((Message("user", "Go."), answer)))  # Its failure is the cause.
            fault = "ends an answer with no special token" if answer.content in text else "does not print an answer"
            raise WorkerError(
                f"{self._template.name} {fault}, so gloam cannot place the loss; correct it, or use "
                f'"input_ids" rows with "labels"{self._template.hint}'
            )
        self._ends = ends
        self._markers = Markers(self._template, tokenizer)

    def samples(self, conversation: Conversation, notes: Notes) -> list[Sample]:
        self._review(conversation, notes)
        taught = self._taught_turns(conversation)
        _review_answers(conversation, taught, notes)
        return self._samples(conversation, taught, notes)

    def continuation(self, conversation: Conversation, start: int, notes: Notes) -> Sample:
        """One sample, in which the messages before number `start` are a prompt and carry no loss."""
        self._review(conversation, notes)
        taught = {index for index in self._taught_turns(conversation) if index >= start}
        sample, *more = self._samples(conversation, taught, notes)
        if more:
            raise WorkerError(
                "the chat template drops the reasoning of an earlier turn of this answer, and an answer that is scored "
                "as a whole cannot be split; use --earlier-reasoning keep, template or mask"
            )
        return sample

    def _samples(self, conversation: Conversation, taught: set[int], notes: Notes) -> list[Sample]:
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

    def prompts(self, conversation: Conversation, places: list[int], notes: Notes) -> Iterator[list[int]]:
        """What a server would give the model, to have it write the message at each of these places."""
        self._review(conversation, notes)
        transcribe(conversation, self._template, self._ends)  # Refuses what the template would drop.
        for context in map(conversation.first, places):
            text = self._template.render_prompt(context)
            yield self._tokenizer.encode_chat(text, self._plain_places(context, text, is_prompt=True))[0]

    def _review(self, conversation: Conversation, notes: Notes) -> None:
        policy = self._options.spelled_markers
        for marker in self._markers.spelled_in(conversation):
            if policy is SpelledMarkers.ERROR:
                raise WorkerError(
                    f"a message spells the role marker {marker}; remove it, or use --spelled-markers text"
                )
            notes.add(Note.MARKERS_AS_TEXT if policy is SpelledMarkers.TEXT else Note.MARKERS_AS_TOKENS, marker)
        self._template.require_variables(conversation.arguments, '"chat_template_kwargs"')
        self._refuse_unprinted_keys(conversation)

    def _refuse_unprinted_keys(self, conversation: Conversation) -> None:
        """A template may print a key that gloam does not know. If it does not, the key must be mere metadata."""
        places = {key: message.place for message in conversation.messages[::-1] for key in _content_keys(message)}
        for key, place in places.items():
            if not self._template.prints(conversation, key):
                raise WorkerError(
                    f'{place}: the model would never see "{key}", as the chat template does not print it. Move it into '
                    f'"content", "reasoning_content" or "tool_calls"; --columns {key}= leaves it out'
                )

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
            if not (in_round := taught.intersection(range(start, end))):
                continue
            so_far = conversation.first(end)
            transcript = transcribe(so_far, self._template, self._ends)
            stripped = {turn.message for turn in transcript.turns if turn.lost_reasoning} & in_round
            yield from (self._sample_as_last(conversation, message, notes) for message in sorted(stripped))
            if in_round - stripped:
                yield self._label(so_far, transcript, in_round - stripped, notes)

    def _sample_as_last(self, conversation: Conversation, message: int, notes: Notes) -> Sample:
        """For a template that shows only the last turn's reasoning."""
        so_far = conversation.first(message + 1)
        transcript = transcribe(so_far, self._template, self._ends)
        if transcript.turns[-1].lost_reasoning:
            raise WorkerError(
                f"{so_far.messages[-1].place}: the chat template never prints this turn's reasoning. Give a "
                "--chat-template that does, or use --earlier-reasoning template to teach the answers without it"
                + self._template.hint
            )
        return self._label(so_far, transcript, {message}, notes)

    def _plain_places(self, conversation: Conversation, text: str, *, is_prompt: bool = False) -> set[int]:
        if self._options.spelled_markers is SpelledMarkers.TEXT and self._markers.spelled_in(conversation):
            return self._markers.places(conversation, text, is_prompt=is_prompt)
        return set()

    def _label(self, conversation: Conversation, transcript: Transcript, taught: set[int], notes: Notes) -> Sample:
        ids, ranges = self._tokenizer.encode_chat(transcript.text, self._plain_places(conversation, transcript.text))
        labels, weights = [NO_LOSS] * len(ids), [1.0] * len(ids)
        for turn in reversed(transcript.turns):  # A closing moves the tokens after it.
            # A token that straddles the start of a turn holds some of the answer, so it carries loss.
            own = _tokens_touching(ranges, turn.start, turn.end)
            closing = self._tokenizer.encode_chat(turn.closing)[0] if turn.closing else []
            ids[own.stop : own.stop] = closing
            labels[own.stop : own.stop] = closing if turn.message in taught else [NO_LOSS] * len(closing)
            weights[own] = [conversation.messages[turn.message].weight] * (len(ids[own]) + len(closing))
            if turn.message not in taught:
                continue
            labels[own] = ids[own]
            for muted in (_tokens_touching(ranges, start, end) for start, end in turn.muted):
                labels[muted] = [NO_LOSS] * len(labels[muted])
            notes.add(Note.LOST_REASONING, count=turn.lost_reasoning)
        return weighted_sample(ids, labels, weights)


def load_labeler(model: Path, options: Options) -> Labeler:
    """For a row that is the first to need one. To skip that row would not help."""
    try:
        return Labeler(load_tokenizer(model), options)
    except WorkerError as error:
        raise SetupError(str(error)) from error


def _tokens_touching(ranges: Ranges, start: int, end: int) -> slice:
    first = bisect.bisect_right(ranges, start, key=lambda characters: characters[1])
    return slice(first, bisect.bisect_left(ranges, end, key=lambda characters: characters[0]))


def _content_keys(message: Message) -> Iterator[str]:
    for key, value in message.extras.items():
        names_a_tool = key == "metadata" and message.role == "assistant" and value and isinstance(value, str)  # GLM-4
        marks_reasoning = (key, value) == ("channel", "analysis")  # OpenAI's Harmony
        own_text = f"{message.reasoning}\n{message.content}"
        if names_a_tool or marks_reasoning or (keys.may_hold_content(key, value) and not keys.repeats(value, own_text)):
            yield key


def _review_answers(conversation: Conversation, taught: set[int], notes: Notes) -> None:
    for index in conversation.answers():
        message = conversation.messages[index]
        notes.add(Note.SWITCHED_OFF, count=message.loss is False)
        if index in taught and not (message.content.strip() or message.calls or message.reasoning):
            if not message.loss:
                raise WorkerError(f"{message.place}: {EMPTY_ANSWER}")
            notes.add(Note.EMPTY_ANSWERS)
