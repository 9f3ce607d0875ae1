"""How rows become tokens: the `options` of a request. Each is named for its flag, whose value the C++ side checked."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from gloam_worker.errors import WorkerError


class ReasoningPolicy(enum.StrEnum):
    """What to do about a turn whose reasoning the template drops."""

    SPLIT = "split"
    TEMPLATE = "template"
    KEEP = "keep"
    MASK = "mask"


class LossOn(enum.StrEnum):
    """Which of the assistant's turns carry loss, where the row has no switch of its own."""

    ALL_TURNS = "all-turns"
    LAST_ROUND = "last-round"
    LAST_TURN = "last-turn"


class SpelledMarkers(enum.StrEnum):
    """What becomes of a role marker that a message spells."""

    TEXT = "text"
    TOKEN = "token"
    ERROR = "error"


class BadRows(enum.StrEnum):
    ERROR = "error"
    SKIP = "skip"


class Objective(enum.StrEnum):
    """The kind of rows that a run needs. The C++ side names one objective for all that read the same kind."""

    SFT = "sft"
    DPO = "dpo"
    KTO = "kto"
    GRPO = "grpo"


_Choice = TypeVar("_Choice", bound=enum.StrEnum)


@dataclass(frozen=True)
class Options:
    objective: Objective
    columns: dict[str, str]
    bad_rows: BadRows
    max_rows: int | None  # Of each file.
    system: str | None  # For the conversations that have no system message.
    chat_template: str | None  # Its text.
    template_args: dict[str, Any]
    earlier_reasoning: ReasoningPolicy
    loss_on: LossOn
    spelled_markers: SpelledMarkers
    shipped_rewards: list[str]  # Which each row must suit.

    @classmethod
    def read(cls, values: Mapping[str, Any]) -> "Options":
        def choose(flag: str, choices: type[_Choice]) -> _Choice:
            """The first is the default."""
            try:
                return choices(values.get(flag, next(iter(choices))))
            except ValueError as error:
                raise WorkerError(f'--{flag} must be one of {", ".join(choices)}, not "{values[flag]}"') from error

        return cls(
            objective=choose("objective", Objective),
            columns=values.get("columns", {}),
            bad_rows=choose("bad-rows", BadRows),
            max_rows=values.get("max-rows"),
            system=values.get("system") or None,
            chat_template=values.get("chat-template"),
            template_args=values.get("template-args", {}),
            earlier_reasoning=choose("earlier-reasoning", ReasoningPolicy),
            loss_on=choose("loss-on", LossOn),
            spelled_markers=choose("spelled-markers", SpelledMarkers),
            shipped_rewards=values.get("reward", []),
        )
