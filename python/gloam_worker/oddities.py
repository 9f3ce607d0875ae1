"""What pasting and saving leave in a text unseen.

It changes the tokens, and gloam keeps it: the data may mean it, and a server would pass it on too. So it is counted.
"""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from typing import Any

from gloam_worker.conversation import Conversation
from gloam_worker.keys import strings_in

_UNSEEN = {
    "no-break spaces": re.compile("[\xa0\u202f]"),
    "control characters": re.compile("[\x00-\x08\x0e-\x1f\x7f\ufeff]"),
    "replacement characters": re.compile("\ufffd"),
}
_FUNCTION_KEYS = ("name", "description", "parameters", "strict", "defer_loading")


def in_conversation(conversation: Conversation) -> Iterator[str]:
    contents = [message.content for message in conversation.messages]
    others = [(message.reasoning, [call.arguments for call in message.calls]) for message in conversation.messages]
    yield from in_texts([*contents, *strings_in([others, conversation.tools])])
    if any(content.startswith(" ") or content.endswith(" ") for content in contents):
        yield "spaces around a message"
    yield from _in_tools(conversation.tools)


def in_texts(texts: Iterable[str]) -> Iterator[str]:
    joined = "\n".join(texts)
    yield from (name for name, pattern in _UNSEEN.items() if pattern.search(joined))
    if not unicodedata.is_normalized("NFC", joined):
        yield "decomposed letters"


def _in_tools(tools: Iterable[dict[str, Any]]) -> Iterator[str]:
    """Templates print a tool as it is, and clients send the keys of OpenAI's schema, in its order."""
    spellings = [list(tool.get("function", tool)) for tool in tools]
    if any(key not in _FUNCTION_KEYS for keys in spellings for key in keys):
        yield "tools with keys of their own"
    if any(keys[0] != "name" for keys in spellings):
        yield "tools that do not start with their name"
