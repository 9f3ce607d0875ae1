"""Reads rows as prompts that the model answers while it trains, each with what its rewards need to know."""

import dataclasses
import functools
from typing import Any

from gloam_worker import kinds, strict_json, token_fields
from gloam_worker.conversation import THINK_CLOSE, Conversation
from gloam_worker.dialogues import ANSWERS, DIALOGUES
from gloam_worker.encoder import Encoder
from gloam_worker.errors import WorkerError, located
from gloam_worker.kinds import Kind
from gloam_worker.labels import Sample
from gloam_worker.layouts import Tokens, start_of_row
from gloam_worker.manner import Manner
from gloam_worker.notes import Note, Notes
from gloam_worker.prompt import encode_plain
from gloam_worker.prompt_layouts import PlainPrompt, PromptLayouts, PromptRow, take_prompt
from gloam_worker.rewards.groups import Group
from gloam_worker.rewards.shipped import SHIPPED
from gloam_worker.spelling import plain
from gloam_worker.template import spell_message
from gloam_worker.tokenizer import load_tokenizer
from gloam_worker.weights import NO_LOSS

_NEEDS = 'a prompt as "prompt", "messages", "question" or "input_ids"'
_LOSS_PLACES = ("labels", *token_fields.MASKS)
# Elsewhere these are parts of a sample. Here they are the rewards' alone, and may hold anything.
_FOR_REWARDS = (*ANSWERS, "labels", *token_fields.SCALES)


class RolloutLayouts(PromptLayouts):
    def read_task(self, row: object, notes: Notes) -> tuple[PromptRow, dict[str, Any]]:
        """The prompt, and the row's other columns. One that --columns renames is there under both names."""
        row, fields = self._open(row)
        has_prompt = kinds.has_question(fields) or any(key in fields for key in (*DIALOGUES, "input_ids"))
        if kinds.is_pair(fields) or not has_prompt:
            raise kinds.wrong_kind(fields, _NEEDS)
        offered = {key: value for key, value in fields.items() if key not in _FOR_REWARDS}
        rest = dict(offered)
        prompt = take_prompt(rest, set(map(self._new_name, row)), notes)
        if _is_rated(fields, prompt):
            raise kinds.wrong_kind(fields, _NEEDS)
        if isinstance(prompt, Conversation):
            prompt = self._review_messages(prompt, notes)
            if _is_one_string(prompt) and (answer := next((key for key in ANSWERS if key in fields), None)):
                notes.add(Note.TEMPLATED_PROMPTS, answer)
        elif isinstance(prompt, Tokens):
            notes.add(Note.LABELS_OF_PROMPTS, count=any(key in fields for key in _LOSS_PLACES))
        (prompt,) = self._with_system([prompt], notes)
        used = offered.keys() - rest.keys() | {""}
        columns = {key: value for key, value in row.items() if self._new_name(key) not in used}
        renamed = {self._new_name(key): value for key, value in columns.items() if plain(key) in self._renamed}
        return prompt, columns | renamed


class RolloutEncoder(Encoder):
    """One sample with no labels for each row, with these facts.

    context    the prompt as TRL hands it to a reward function: messages, a string, or null for tokens
    columns    the row's other columns
    reference  the text of a last answer that was cut off the prompt, if any; the whole message, if it calls tools
    tools      the row's tools, if any
    """

    @functools.cached_property
    def layouts(self) -> RolloutLayouts:
        return RolloutLayouts(self._options.columns, self._options.system)

    def samples(self, row: object, notes: Notes) -> list[Sample]:
        """A row that a shipped reward cannot use is refused now, and not in the step that draws it."""
        (sample,) = self._encode(row, notes)
        template = {"chat-template": self._options.chat_template, "template-args": self._options.template_args}
        for name in filter(SHIPPED.__contains__, self._options.shipped_rewards):
            fields = {"source": "", "prompt_ids": sample["input_ids"], "facts": sample["facts"], "answers": []}
            with located(f"the reward {name}"):
                SHIPPED[name](Group.read(fields, self._model, template))
        return [sample]

    def _encode(self, row: object, notes: Notes) -> list[Sample]:
        prompt, columns = self.layouts.read_task(row, notes)
        match prompt:
            case Conversation():
                asked, reference = _cut_off_answer(prompt, notes)
                (ids,) = self._labeler.prompts(asked, [len(asked.messages)], notes)
                # The model itself decides whether its answer has reasoning.
                notes.add_manner(manner := Manner(0, self._options.template_args | asked.arguments))
                return [self._with_manner(_sample(ids, _context_of(asked) | reference, columns), manner)]
            case PlainPrompt(text):
                ids = encode_plain(load_tokenizer(self._model), text, None, None)
                return [_sample(ids, {"context": text}, columns)]
            case Tokens(fields):
                return [_sample(token_fields.checked_ids(fields["input_ids"]), {"context": None}, columns)]


def _is_rated(fields: dict[str, Any], prompt: PromptRow) -> bool:
    """A "label" is often what a reward expects, so it is KTO's only where it has an answer to be about."""
    is_answered = isinstance(prompt, Conversation) and prompt.messages[-1].role == "assistant"
    is_verdict = "kto_tag" in fields or str(fields.get("label")).lower() in ("true", "false")
    return ("completion" in fields or (is_answered and is_verdict)) and kinds.kind_of(fields) is Kind.RATED


def _is_one_string(conversation: Conversation) -> bool:
    """Whether the row has nothing for the template but a string under "prompt"."""
    return [message.place for message in conversation.messages] == ["prompt"] and not conversation.tools


def _cut_off_answer(conversation: Conversation, notes: Notes) -> tuple[Conversation, dict[str, Any]]:
    *before, last = conversation.messages
    if last.role != "assistant":
        return conversation, {}
    if len(before) == start_of_row(conversation):
        raise WorkerError("the conversation has nothing before its answer; add the question")
    notes.add(Note.ANSWERS_CUT_OFF)
    _, has_reasoning, text = last.content.partition(THINK_CLOSE)
    answer = dataclasses.replace(last, content=text.lstrip() if has_reasoning else last.content, reasoning=None)
    return conversation.first(len(before)), {"reference": spell_message(answer) if answer.calls else answer.content}


def _context_of(asked: Conversation) -> dict[str, Any]:
    if _is_one_string(asked):
        return {"context": asked.messages[0].content}
    return {"context": list(map(spell_message, asked.messages))} | ({"tools": asked.tools} if asked.tools else {})


def _sample(ids: list[int], facts: dict[str, Any], columns: dict[str, Any]) -> Sample:
    facts = strict_json.expressible(facts | {"columns": columns})
    return {"input_ids": ids, "labels": [NO_LOSS] * len(ids), "facts": facts}
