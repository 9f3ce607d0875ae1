"""What the user should hear about a file: counted row by row, and told once at the end."""

import collections
import enum
from collections.abc import Iterator

from gloam_worker.replies import counted

_DETAILS_SHOWN = 8
_DETAILS_KEPT = 1000  # Rows may all have keys of their own, and memory must not grow with them.


class Note(enum.Enum):
    """Each is what it counts, and a text with a place for the count or for the details with theirs."""

    TITLE_LINES = "line", "passed over {count} above the header"
    REPEATED_HEADER = "line", "passed over {count} with the header again"
    PARTED_TEXT = "place", "the text is long, so it is parted into documents in {count}"
    BAD_ROWS = "bad row", "skipped {count}, the first at {first}"
    SPLIT = "conversation", "split {count} with earlier reasoning into one sample a round"
    MASKED_FOR_REASONING = "assistant turn", "no loss on {count} whose reasoning the chat template drops"
    LOST_REASONING = (
        "assistant turn",
        (
            "the chat template drops the reasoning of {count}, so the model learns to answer there without it; "
            "--earlier-reasoning {first} changes that"
        ),
    )
    SWITCHED_OFF = "assistant turn", "no loss on {count}, as the rows ask"
    EMPTY_ANSWERS = "assistant turn", "there is no text in {count}, which teaches the model to say nothing"
    UNENDED_CALLS = (
        "assistant turn",
        (
            "the chat template writes no end token after the tool calls of {count}, so the model cannot learn to stop "
            "there; --chat-template takes a corrected one"
        ),
    )
    MARKERS_AS_TOKENS = (
        "conversation",
        (
            "messages spell role markers, which become the real tokens: {details}. --spelled-markers text keeps them "
            "as plain text"
        ),
    )
    MARKERS_AS_TEXT = "conversation", "messages spell role markers, which are kept as plain text: {details}"
    PLAIN_COMPLETIONS = (
        "row",
        (
            'read "prompt" and "completion" as plain text in {count}; --columns completion=response puts them '
            "through the chat template"
        ),
    )
    NO_QUESTION = "row", 'took "input" for the whole question in {count}'
    ODDITIES = "row", "kept what may be slips of pasting or saving, and changes the tokens: {details}"
    UNREAD_ARGUMENTS = "row", 'the chat template does not read these "chat_template_kwargs": {details}'
    UNKNOWN_ROW_KEYS = "row", "ignored unknown keys: {details}"
    UNKNOWN_MESSAGE_KEYS = (
        "message",
        "passed unknown message keys to the chat template, which may ignore them: {details}",
    )


class Notes:
    def __init__(self) -> None:
        self._counts: dict[Note, collections.Counter[str]] = {}

    def add(self, note: Note, detail: str = "", count: int = 1) -> None:
        if count > 0:
            details = self._counts.setdefault(note, collections.Counter())
            details[detail if detail in details or len(details) < _DETAILS_KEPT else "…"] += count

    def merge(self, later: "Notes") -> None:
        for note, details in later._counts.items():
            for detail, count in details.items():
                self.add(note, detail, count)

    def texts(self) -> Iterator[str]:
        for note in Note:
            if details := self._counts.get(note):
                unit, text = note.value
                total = counted(details.total(), unit)
                yield text.format(count=total, first=next(iter(details)), details=_list(details, unit))


def _list(details: collections.Counter[str], unit: str) -> str:
    listed = ", ".join(f'"{name}" ({counted(count, unit)})' for name, count in details.most_common(_DETAILS_SHOWN))
    return listed if len(details) <= _DETAILS_SHOWN else f"{listed} and {len(details) - _DETAILS_SHOWN:,} more"
