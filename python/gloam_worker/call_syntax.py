"""Reads tool calls back from text, in the syntax that a chat template writes them in.

The syntax is learned from trial calls, so no model is named here. Arguments are either one JSON object, as DeepSeek and
Qwen write them, or keys and values between tags, as GLM does.
"""

import contextlib
import itertools
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from gloam_worker import strict_json
from gloam_worker.conversation import Conversation, Message, ToolCall
from gloam_worker.errors import WorkerError, trial
from gloam_worker.template import ChatTemplate
from gloam_worker.turn_ends import TurnEnds

_NAME, _QUESTION, _ANSWER = "trialname", "trialquestion", "trialanswer"
_CALL = ToolCall(_NAME, {"firstkey": "firstvalue", "secondkey": "secondvalue"})
_HARDER_CALLS = (ToolCall("a.b-c", {}), ToolCall(_NAME, {"n": 1.5, "list": [{"x": None}], "text": ' "two"\n lines'}))
_TOOLS = ({"type": "function", "function": {"name": "trial", "description": "", "parameters": {}}},)
_ATOM = re.compile(r"<[^<>]*>|\w+|\s+|.")  # Delimiters are compared in these, so that none starts inside a tag.

# Between tags a string is written bare, so only a tool's schema tells "5" from 5. This takes a tool's name and a key.
IsString: TypeAlias = Callable[[str, str], bool]


@dataclass(frozen=True)
class CallSyntax:
    """Each is a regular expression."""

    head: str  # Up to the arguments, with the name as its group.
    argument: str | None  # With the key and the value as its groups. None for JSON.
    close: str
    wrappers: tuple[str, str]  # Around all calls of a turn.

    def parse(self, text: str, is_string: IsString = lambda name, key: False) -> tuple[str, list[ToolCall]]:
        """What is left of the text, and its calls. One that is not well formed stays text."""
        rest, calls, taken = "", [], 0
        for head in re.finditer(self.head, text):
            if head.start() >= taken and (found := self._read_call(head, is_string)):
                rest += text[taken : head.start()]
                calls.append(found[0])
                taken = found[1]
        if not calls:
            return text, []
        rest += text[taken:]
        for wrapper in self.wrappers:
            rest = re.sub(wrapper, "", rest, count=1)
        return rest.strip(), calls

    def _read_call(self, head: re.Match[str], is_string: IsString) -> tuple[ToolCall, int] | None:
        text, name, at = head.string, head[1], head.end()
        arguments: Any = {}
        if self.argument is None:
            arguments, at = _json_at(text, at)
        else:
            while found := re.compile(self.argument, re.DOTALL).match(text, at):
                key, value, at = found[1], found[2], found.end()
                arguments[key] = value
                with contextlib.suppress(WorkerError):
                    arguments[key] = value if is_string(name, key) else _unless_string(strict_json.parse(value), value)
        close = re.compile(self.close).match(text, at)
        return (ToolCall(name, arguments), close.end()) if close and isinstance(arguments, dict) else None


def learn_call_syntax(template: ChatTemplate, ends: TurnEnds | None) -> CallSyntax | None:
    """None, if what is learned does not read other calls back as they were."""

    def render(content: str = "", *calls: ToolCall) -> str:
        messages = (Message("user", _QUESTION), Message("assistant", content, calls=calls))
        return template.render(Conversation(messages, _TOOLS)).rpartition(_QUESTION)[2]

    def written(*calls: ToolCall) -> str:
        """As the model writes them: after the prompt, and without the token that stops it."""
        text = render("", *calls)
        text = text.removeprefix(_common_start(text, render(_ANSWER).partition(_ANSWER)[0]))
        return min((text.partition(token)[0] for token in (ends.tokens if ends else ())), key=len, default=text)

    twice = ""
    with trial():  # A template may allow only one call.
        twice = written(_CALL, _CALL)
    with trial():
        syntax = _from_examples(written(_CALL), twice)
        if syntax and all(syntax.parse(written(call))[1] == [call] for call in _HARDER_CALLS):
            return syntax
    return None


def _from_examples(once: str, twice: str) -> CallSyntax | None:
    opening, _, body = once.partition(_NAME)
    in_json = next((at for at, letter in enumerate(body) if _json_at(body, at)[0] == _CALL.arguments), None)
    in_tags = re.fullmatch(r"(.*)firstkey(.*)firstvalue(.*)secondkey\2secondvalue(.*)", body, re.DOTALL)
    if in_json is not None:
        after_name, argument, end = body[:in_json], None, _json_at(body, in_json)[1]
    elif in_tags:
        key_open = _common_end(in_tags[1], in_tags[3])
        value_close = in_tags[3].removesuffix(key_open)
        after_name, end = in_tags[1].removesuffix(key_open), in_tags.start(4) + len(value_close)
        argument = rf"\s*{_loose(key_open)}\s*(.*?)\s*{_loose(in_tags[2])}(.*?){_loose(value_close)}"
    else:
        return None
    closing = body[end:]
    between = twice.split(_NAME)[1][end:] if twice.count(_NAME) == 2 else closing + opening
    call_open, call_close = _common_end(opening, between), _common_start(closing, between)
    return CallSyntax(
        head=rf"{_loose(call_open)}\s*([\w.:/-]+)\s*{_loose(after_name)}\s*",
        argument=argument,
        close=rf"\s*{_loose(call_close)}",
        wrappers=(_loose(opening.removesuffix(call_open).strip()), _loose(closing.removeprefix(call_close).strip())),
    )


def _unless_string(parsed: object, text: str) -> object:
    """A string is written bare, so quotes around one belong to it."""
    return text if isinstance(parsed, str) else parsed


def _json_at(text: str, at: int) -> tuple[object, int]:
    with contextlib.suppress(ValueError, RecursionError, WorkerError):
        end = json.JSONDecoder().raw_decode(text, at)[1]
        return strict_json.parse(text[at:end]), end
    return None, at


def _common_start(one: str, other: str) -> str:
    return "".join(_while_equal(_ATOM.findall(one), _ATOM.findall(other)))


def _common_end(one: str, other: str) -> str:
    return "".join(_while_equal(_ATOM.findall(one)[::-1], _ATOM.findall(other)[::-1])[::-1])


def _while_equal(ones: list[str], others: list[str]) -> list[str]:
    return [one for one, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(ones, others, strict=False))]


def _loose(delimiter: str) -> str:
    """Matches it with any white space inside. At its edges it takes only its own, since more would be a value's."""
    core = delimiter.strip()
    before, _, after = delimiter.partition(core) if core else (delimiter, "", "")
    atoms = (re.escape(atom) for atom in _ATOM.findall(core) if not atom.isspace())
    return f"(?:{re.escape(before)})?" + r"\s*".join(atoms) + f"(?:{re.escape(after)})?"
