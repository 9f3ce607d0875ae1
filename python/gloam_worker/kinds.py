"""Tells which objective a row suits, so that a row of the wrong kind is refused with the way out."""

import enum
from collections.abc import Collection
from typing import Any

from gloam_worker import keys
from gloam_worker.dialogues import ANSWERS, DIALOGUES, QUESTIONS
from gloam_worker.errors import WorkerError, trial
from gloam_worker.messages import parse_messages
from gloam_worker.row_weights import truth_of

CHOSEN = ("chosen", "chosen_response")
REJECTED = ("rejected", "rejected_response", "rejected_messages")


class Kind(enum.StrEnum):
    PAIR = "a pair of a chosen and a rejected answer, which suits --objective dpo"
    RATED = "an answer that is labelled as good or bad, which suits --objective kto"
    SAMPLE = "one sample to imitate, which suits --objective sft"
    PROMPT = "a prompt with no answer, which suits --objective grpo"


def has_question(names: Collection[str]) -> bool:
    return any(key in names for key in (*QUESTIONS, "input"))


def is_exchange(names: Collection[str]) -> bool:
    return has_question(names) and any(key in names for key in ANSWERS)


def is_pair(names: Collection[str]) -> bool:
    """ms-swift has no key for the chosen answer, which is that of an ordinary sample."""
    return any(key in names for key in REJECTED) and any(key in names for key in (*CHOSEN, *DIALOGUES, *ANSWERS))


def kind_of(fields: dict[str, Any]) -> Kind | None:
    if is_pair(fields):
        return Kind.PAIR
    if any(key in fields for key in (*CHOSEN, *REJECTED)):  # Half a pair suits nothing.
        return None
    dialogue = next((key for key in DIALOGUES if key in fields), None)
    if (_is_answered(fields, dialogue) if dialogue else is_exchange(fields)) or "input_ids" in fields:
        return Kind.RATED if any(truth_of(fields.get(key)) is not None for key in keys.VERDICTS) else Kind.SAMPLE
    if dialogue or has_question(fields):
        return Kind.PROMPT
    return Kind.SAMPLE if "text" in fields else None


def wrong_kind(fields: dict[str, Any], needs: str) -> WorkerError:
    """`needs` says what a row must have under the run's objective."""
    if kind := kind_of(fields):
        return WorkerError(f"this objective needs {needs}, but the row is {kind}")
    found = ", ".join(f'"{key}"' for key in list(fields)[:12]) or "no keys"
    return WorkerError(
        f"this objective needs {needs}, but the row has {found}. Fill in what is missing, or rename keys with "
        "--columns OLD=NEW"
    )


def refusal_under_sft(fields: dict[str, Any], fault: str) -> str:
    """For a row that has this fault as a sample. A prompt may be a sample whose answer is missing, so both are said."""
    kind = kind_of(fields)
    if kind is Kind.PAIR and any(key in fields for key in CHOSEN):
        return (
            f"the row is {kind}. To teach the chosen answers alone, use --columns chosen=response, or chosen=messages "
            "if they are whole conversations"
        )
    return f"{fault}. As it stands, the row is {kind}" if kind is Kind.PROMPT else fault


def _is_answered(fields: dict[str, Any], dialogue: str) -> bool:
    with trial():  # Messages that cannot be read are most likely an ordinary sample's.
        return any(message.role == "assistant" for message in parse_messages(fields[dialogue], dialogue))
    return True
