"""A prompt with its answers, and the keywords that TRL would give a reward function for them."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

from gloam_worker.answers import TurnReader, opens_reasoning
from gloam_worker.conversation import Message
from gloam_worker.errors import WorkerError
from gloam_worker.template import spell_message
from gloam_worker.tokenizer import has_tokenizer, load_tokenizer
from gloam_worker.tools import parse_calls

_OWN_KEYWORDS = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")
_TOKENS_OF_PROMPTS_END = 8  # As in src/tasks/prompter.cpp.


@dataclass(frozen=True)
class Group:
    source: str
    prompt: list[dict[str, Any]] | str | None
    columns: dict[str, Any]
    reference: str | None  # What the row itself has in the answer's place. `reader` expects its tool calls.
    answer_ids: list[list[int]]  # With the token that stopped each.
    stopped: list[bool]  # As opposed to cut.
    texts: list[str] | None  # Without that token. None if the model has no tokenizer.
    starts_in_reasoning: bool
    reader: TurnReader

    @classmethod
    def read(cls, fields: dict[str, Any], model: Path, options: dict[str, Any]) -> Self:
        """`fields` has `source`, `prompt_ids`, the `facts` of `RolloutEncoder`, and `answers`: `ids` and `stopped`."""
        facts, prompt_ids, answers = fields["facts"], fields["prompt_ids"], fields["answers"]
        prompt, tools = facts["context"], facts.get("tools", [])
        turn = reference if isinstance(reference := facts.get("reference"), dict) else {"content": reference}
        texts, starts_in_reasoning = None, False
        if has_tokenizer(model):
            decode = load_tokenizer(model).decode
            texts = [decode(each["ids"][:-1] if each["stopped"] else each["ids"]) for each in answers]
            starts_in_reasoning = opens_reasoning(decode(prompt_ids[-_TOKENS_OF_PROMPTS_END:]))
            prompt = decode(prompt_ids) if prompt is None else prompt
        return cls(
            source=fields["source"],
            prompt=prompt,
            columns=({"tools": tools} if tools else {}) | facts["columns"],
            reference=turn["content"],
            answer_ids=[each["ids"] for each in answers],
            stopped=[each["stopped"] for each in answers],
            texts=texts,
            starts_in_reasoning=starts_in_reasoning,
            reader=TurnReader(model, options, tools, parse_calls(turn.get("tool_calls"))),
        )

    @property
    def question(self) -> str | None:
        if isinstance(self.prompt, list):
            return next((each["content"] for each in reversed(self.prompt) if each["role"] == "user"), None)
        return self.prompt

    def messages(self) -> list[Message]:
        if self.texts is None:
            raise WorkerError("the model has no tokenizer, so its answers have no text")
        return [self.reader.read(text, self.starts_in_reasoning) for text in self.texts]

    def texts_or_none(self) -> Sequence[str | None]:
        return [None] * len(self.answer_ids) if self.texts is None else self.texts

    def completions(self) -> Sequence[object]:
        if isinstance(self.prompt, list):
            return [[spell_message(each)] for each in self.messages()]
        return self.texts_or_none()


def keywords(groups: Sequence[Group], state: SimpleNamespace) -> dict[str, Any]:
    """All but the two functions for logging, which cannot be sent to another process.

    Each answer has a copy of its row, as in TRL, so a function may append to a prompt.
    """
    rows = [copy.deepcopy({"prompts": group.prompt} | _columns_of(group)) for group in groups for _ in group.answer_ids]
    names = dict.fromkeys(name for row in rows for name in row)
    return {
        "completions": [completion for group in groups for completion in group.completions()],
        "completion_ids": [ids for group in groups for ids in group.answer_ids],
        "trainer_state": state,
    } | {name: [row.get(name) for row in rows] for name in names}


def _columns_of(group: Group) -> dict[str, Any]:
    for name in _OWN_KEYWORDS:
        if name in group.columns:
            raise WorkerError(
                f'{group.source}: the column "{name}" has the name of a keyword that reward functions get from gloam. '
                f"Rename it, or leave it out with --columns {name}="
            )
    return ({} if group.reference is None else {"reference": group.reference}) | group.columns
