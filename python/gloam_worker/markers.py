"""Role markers that messages spell, such as a `<|user|>` in a question about chat templates.

A tokenizer cannot tell them from the template's own, so unless they are kept as text they forge a turn.
"""

import dataclasses
import re
from collections.abc import Callable
from typing import Any

from gloam_worker.conversation import THINK_CLOSE, THINK_OPEN, Conversation, Message, ToolCall
from gloam_worker.errors import WorkerError, trial
from gloam_worker.template import ChatTemplate
from gloam_worker.tokenizer import Tokenizer


class Markers:
    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer) -> None:
        self._template = template
        markers = set(tokenizer.control_tokens)
        with trial():  # Not every tokenizer calls the template's role tokens special.
            text = template.render(Conversation((Message("user", "Go."), Message("assistant", "Gone."))))
            markers.update(token for token in tokenizer.added_tokens if token in text and token.strip())
        longest_first = sorted(markers - {THINK_OPEN, THINK_CLOSE}, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)))

    def spelled_in(self, conversation: Conversation) -> list[str]:
        """Each marker once, in order."""
        texts = [text for message in conversation.messages for text in (message.content, message.reasoning or "")]
        calls = [(call.name, call.arguments) for message in conversation.messages for call in message.calls]
        return list(dict.fromkeys(self._pattern.findall("\n".join([*texts, repr((calls, conversation.tools))]))))

    def places(self, conversation: Conversation, text: str, *, is_prompt: bool) -> set[int]:
        """Where they start in `text`, the rendered conversation: it changes there if their spelling does."""
        defaced = _map_texts(conversation, lambda piece: self._pattern.sub(lambda found: "~" + found[0][1:], piece))
        other = self._template.render_prompt(defaced) if is_prompt else self._template.render(defaced)
        if len(other) != len(text):
            raise WorkerError("the chat template acts on the role markers that this row spells; remove them")
        return {
            found.start() for found in self._pattern.finditer(text) if not other.startswith(found[0], found.start())
        }


def _map_texts(conversation: Conversation, change: Callable[[str], str]) -> Conversation:
    def within(value: Any) -> Any:
        match value:
            case str():
                return change(value)
            case list() | tuple():
                return type(value)(map(within, value))
            case dict():
                return {within(key): within(item) for key, item in value.items()}
            case ToolCall():
                return dataclasses.replace(value, name=change(value.name), arguments=within(value.arguments))
            case Message():
                parts = {name: within(getattr(value, name)) for name in ("content", "reasoning", "calls")}
                return dataclasses.replace(value, **parts)
            case _:
                return value

    return dataclasses.replace(conversation, messages=within(conversation.messages), tools=within(conversation.tools))
