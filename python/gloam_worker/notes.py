"""What the user should hear about a file: counted row by row, and told once at the end."""

import collections
import enum
from collections.abc import Iterator

from gloam_worker.manner import Manner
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
        "taught {count} without the reasoning that the chat template drops, as --earlier-reasoning template asks",
    )
    ROWS_SWITCHED_OFF = "row", "no loss on the rows that are switched off or marked as bad by {details}"
    BAD_ANSWERS_UNUSED = "row", "--objective kto would learn from the answers that are marked as bad in {count}"
    REJECTED_UNUSED = "row", "--objective dpo would learn from the rejected answers in {count}"
    SAME_SIDES = "pair", "the chosen and the rejected answer are the same in {count}, so neither is preferred"
    OTHER_PROMPTS = "pair", "the chosen and the rejected side differ before their answers in {count}"
    ANSWERS_CUT_OFF = "conversation", 'cut the last answer off {count}, and kept it as the "reference"'
    LABELS_OF_PROMPTS = "row", 'took all "input_ids" for the prompt in {count} with "labels" or a mask'
    SWITCHED_OFF = "assistant turn", "no loss on {count}, as the rows ask"
    EMPTY_ANSWERS = "assistant turn", "there is no text in {count} with the loss on, which teaches to say nothing"
    MARKERS_AS_TOKENS = (
        "conversation",
        "messages spell role markers, which become the real tokens, as --spelled-markers token asks: {details}",
    )
    MARKERS_AS_TEXT = "conversation", "messages spell role markers, which are kept as plain text: {details}"
    PLAIN_COMPLETIONS = (
        "row",
        (
            'read "prompt" and "completion" as plain text in {count}; --columns completion=response puts them '
            "through the chat template"
        ),
    )
    PLAIN_PROMPTS = (
        "row",
        'read "prompt" as plain text in {count}; --columns prompt=question puts it through the chat template',
    )
    PLAIN_PAIRS = (
        "row",
        (
            'read the prompt and both answers as plain text in {count}; if they have a "prompt", --columns '
            "prompt=question puts them through the chat template"
        ),
    )
    SYSTEM_UNUSED = "row", "--system has no effect on {count} of plain text or tokens; it needs a conversation"
    TEMPLATED_PROMPTS = (
        "row",
        (
            'put "prompt" through the chat template in the rows that have {details}; renaming that key to completion '
            "with --columns continues the prompt as plain text, as TRL does"
        ),
    )
    UNSEEN_COLUMNS = "row", "kept these columns beside the answers, but the model does not see them: {details}"
    NO_QUESTION = "row", 'took "input" for the whole question in {count}'
    ODDITIES = "row", "kept what may be slips of pasting or saving, and changes the tokens: {details}"
    UNKNOWN_ROW_KEYS = "row", "passed over keys that hold metadata or repeat the sample: {details}"
    UNKNOWN_MESSAGE_KEYS = "message", "left these keys of messages to the chat template: {details}"


class Notes:
    def __init__(self) -> None:
        self._counts: dict[Note, collections.Counter[str]] = {}
        self.manner: Manner | None = None

    def add(self, note: Note, detail: str = "", count: int = 1) -> None:
        if count > 0:
            details = self._counts.setdefault(note, collections.Counter())
            details[detail if detail in details or len(details) < _DETAILS_KEPT else "…"] += count

    def add_manner(self, manner: Manner | None) -> None:
        if manner is not None:
            self.manner = manner.joined_with(self.manner)

    def merge(self, later: "Notes") -> None:
        self.add_manner(later.manner)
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
