"""What all conversations of a dataset have in common, beside their text."""

from dataclasses import dataclass
from typing import Any

from gloam_worker.conversation import Conversation


@dataclass(frozen=True)
class Manner:
    reasons: bool | None  # None if some have reasoning and some have none.
    variables: dict[str, Any]  # For the template.

    @classmethod
    def of(cls, conversation: Conversation) -> "Manner":
        return cls(any(message.reasoning for message in conversation.messages), dict(conversation.arguments))

    def shared_with(self, other: "Manner | None") -> "Manner":
        if other is None:
            return self
        variables = dict(item for item in self.variables.items() if item in other.variables.items())
        return Manner(self.reasons if self.reasons == other.reasons else None, variables)
