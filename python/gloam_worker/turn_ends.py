"""Learns from a template which tokens end an assistant's turn."""

from dataclasses import dataclass

from gloam_worker.conversation import Conversation, Message
from gloam_worker.errors import trial
from gloam_worker.template import ChatTemplate
from gloam_worker.tokenizer import Tokenizer


@dataclass(frozen=True)
class TurnEnds:
    """Tokens are given by their spelling, and all are control tokens."""

    tokens: frozenset[str]  # The first of these after an assistant's text ends its turn.
    after_answer: str
    after_calls: str
    left_open: bool  # The template has no end-of-turn token: the next role's token ends a turn, and none a last turn.


def learn_turn_ends(template: ChatTemplate, tokenizer: Tokenizer) -> TurnEnds | None:
    """None if no control token follows an answer, as with a template of plain text."""

    def token_after_answer(*next_roles: str) -> str | None:
        answer = Message("assistant", "trial-answer")
        chat = Conversation((Message("user", "Go."), answer, *(Message(role, "More.") for role in next_roles)))
        rest = ""
        with trial():  # The template may not allow that role here.
            rest = template.render(chat).partition(answer.content)[2]
        return min((token for token in tokenizer.control_tokens if token in rest), key=rest.index, default=None)

    if terminator := token_after_answer():
        # A turn with calls may close with another of the checkpoint's end tokens, such as Llama's <|eom_id|>.
        declared = {token for token, token_id in tokenizer.control_tokens.items() if token_id in tokenizer.end_ids}
        return TurnEnds(frozenset({terminator, *declared}), terminator, terminator, left_open=False)

    user, tool, *others = map(token_after_answer, ("user", "tool", "system", "assistant"))
    if user is None:
        return None
    return TurnEnds(frozenset(filter(None, (user, tool, *others))), user, tool or user, left_open=True)
