"""Takes the two sides of a pair out of a row of text, and finds where their shared prompt ends."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from gloam_worker import dialogues, kinds
from gloam_worker.conversation import Conversation, Message
from gloam_worker.dialogues import ANSWERS, DIALOGUES, one_of, take_text
from gloam_worker.errors import WorkerError
from gloam_worker.layouts import Completion, Example
from gloam_worker.messages import holds_messages, parse_messages
from gloam_worker.notes import Note, Notes

_NO_PROMPT = 'the two sides share no prompt; give one as "prompt", or name its key with --columns OLD=prompt'


@dataclass(frozen=True)
class Side:
    """A prompt with one answer."""

    key: str  # Where the row has the answer.
    example: Example
    desirable: bool
    start: int = 0  # Of a conversation: how many of its messages are the prompt.

    def with_example(self, example: Example) -> "Side":
        """`example` has the same answer, and may have more messages before it."""
        start = self.start
        if isinstance(example, Conversation) and isinstance(self.example, Conversation):
            start += len(example.messages) - len(self.example.messages)
        return Side(self.key, example, self.desirable, start)


def take_text_pair(fields: dict[str, Any], columns: set[str], notes: Notes) -> list[Side]:
    """Removes from `fields` what it uses. `columns` also has the keys whose values are null."""
    chosen = one_of(fields, kinds.CHOSEN) or one_of(fields, DIALOGUES) or one_of(fields, ANSWERS)
    rejected = one_of(fields, kinds.REJECTED)
    if _is_plain(fields, columns, chosen, rejected):
        notes.add(Note.PLAIN_PAIRS)
        return _take_plain(fields, chosen, rejected)

    good, bad = _take_messages(fields, chosen), _take_messages(fields, rejected)
    if chosen in DIALOGUES and not _is_whole(bad):  # In ms-swift it replaces all after the last question.
        asked = max((index + 1 for index, message in enumerate(good) if message.role == "user"), default=0)
        bad = good[:asked] + bad
    if _is_whole(good) != _is_whole(bad):
        whole, bare = (chosen, rejected) if _is_whole(good) else (rejected, chosen)
        raise WorkerError(f'"{whole}" is a whole conversation and "{bare}" only an answer; give both in one form')
    if _is_whole(good) or not (kinds.has_question(fields) or one_of(fields, DIALOGUES)):
        prompt = _take_preamble(fields, good)
        shared = _shared_messages(good, bad, notes)
        if not (shared or _is_whole(good)):
            raise WorkerError(_NO_PROMPT)
    else:
        prompt, shared = _take_prompt(fields), 0

    # Both sides have the row's settings, and only the second takes them away.
    return [
        _side(chosen, dialogues.take_settings(dict(fields), prompt + good), len(good) - shared, desirable=True),
        _side(rejected, dialogues.take_settings(fields, prompt + bad), len(bad) - shared, desirable=False),
    ]


def common_length(first: Iterable[object], second: Iterable[object]) -> int:
    return sum(1 for _ in itertools.takewhile(lambda both: both[0] == both[1], zip(first, second, strict=False)))


def _is_plain(fields: dict[str, Any], columns: set[str], chosen: str, rejected: str) -> bool:
    """As for a prompt and a completion, the keys decide: only TRL's own are read without the chat template."""
    if chosen not in (*kinds.CHOSEN, "completion") or not columns.isdisjoint(("system", "tools", "history")):
        return False
    if any(key in fields for key in DIALOGUES) or (kinds.has_question(fields) and "prompt" not in fields):
        return False
    return not any(holds_messages(fields.get(key)) for key in ("prompt", chosen, rejected))


def _take_plain(fields: dict[str, Any], chosen: str, rejected: str) -> list[Side]:
    good, bad = take_text(fields, chosen), take_text(fields, rejected)
    if "prompt" in fields:
        prompt = take_text(fields, "prompt")
    else:  # As TRL's `extract_prompt` cuts them: each side keeps some text, and the space before its first word.
        prompt = good[: max(0, min(common_length(good, bad), len(good) - 1, len(bad) - 1))].removesuffix(" ")
        good, bad = good.removeprefix(prompt), bad.removeprefix(prompt)
    if not prompt:
        raise WorkerError(_NO_PROMPT)
    return [Side(chosen, Completion(prompt, good), True), Side(rejected, Completion(prompt, bad), False)]


def _take_messages(fields: dict[str, Any], key: str) -> list[Message]:
    if key in (*DIALOGUES, "rejected_messages") or holds_messages(fields[key]):
        messages = parse_messages(fields.pop(key), key)
    else:
        messages = dialogues.take_answer({key: fields.pop(key)}, key)  # The row's "reasoning" belongs to neither side.
    if not any(message.role == "assistant" for message in messages):
        raise WorkerError(f'"{key}" has no assistant turn, so there is no answer to compare; add one')
    return messages


def _is_whole(messages: list[Message]) -> bool:
    return messages[0].role in ("system", "user")


def _take_preamble(fields: dict[str, Any], whole: list[Message]) -> list[Message]:
    """TRL puts a prompt of messages before each side. Many datasets only repeat the start of the sides there."""
    if not holds_messages(fields.get("prompt")):
        return []
    prompt = parse_messages(fields.pop("prompt"), "prompt")
    rest_of_whole = map(_substance, whole)
    return [] if all(_substance(message) in rest_of_whole for message in prompt) else prompt


def _take_prompt(fields: dict[str, Any]) -> list[Message]:
    dialogue = one_of(fields, DIALOGUES)
    messages = parse_messages(fields[dialogue], dialogue) if dialogue else []
    if messages and messages[-1].role != "assistant":
        del fields[dialogue]
        return messages
    if kinds.has_question(fields) and (messages := dialogues.take_context(fields, "completion")):
        return messages
    if messages:
        raise WorkerError(
            f'"{dialogue}" ends with an answer, so it cannot be the prompt of two more. If that answer is the chosen '
            "one, use --columns chosen="
        )
    raise WorkerError(_NO_PROMPT)


def _shared_messages(good: list[Message], bad: list[Message], notes: Notes) -> int:
    """How many are the prompt. Each side keeps at least its last answer, even if the other has the same."""
    answers = [[index for index, message in enumerate(side) if message.role == "assistant"] for side in (good, bad)]
    shared = min(common_length(map(_substance, good), map(_substance, bad)), *(each[-1] for each in answers))
    notes.add(Note.OTHER_PROMPTS, count=_is_whole(good[shared:]) or _is_whole(bad[shared:]))
    return shared


def _substance(message: Message) -> object:
    """Without its place, its switches and ids, in which two copies of a prompt may differ."""
    return message.role, message.content, message.reasoning, [(call.name, call.arguments) for call in message.calls]


def _side(key: str, conversation: Conversation, own_messages: int, *, desirable: bool) -> Side:
    """The row's settings may add or remove a system message, so the side's own are counted from the end."""
    return Side(key, conversation, desirable, len(conversation.messages) - own_messages)
