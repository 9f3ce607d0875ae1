"""The manner in which a dataset's conversations are held, beside their text."""

from dataclasses import dataclass
from typing import Any

from gloam_worker.conversation import THINK_CLOSE, THINK_OPEN, Conversation, Message


@dataclass(frozen=True)
class Manner:
    reasoning_lead: float  # The conversations that have reasoning, less those that have none.
    variables: dict[str, Any]  # For the template: those that all conversations share.

    @classmethod
    def of(cls, conversation: Conversation) -> "Manner":
        reasons = any(_reasoning_of(conversation.messages[index]).strip() for index in conversation.answers())
        return cls(1 if reasons else -1, dict(conversation.arguments))

    def joined_with(self, other: "Manner | None") -> "Manner":
        if other is None:
            return self
        variables = dict(item for item in self.variables.items() if item in other.variables.items())
        return Manner(self.reasoning_lead + other.reasoning_lead, variables)


def _reasoning_of(answer: Message) -> str:
    if answer.reasoning is not None:
        return answer.reasoning
    block, is_closed, _ = answer.content.partition(THINK_CLOSE)
    return block.rpartition(THINK_OPEN)[2] if is_closed else ""
