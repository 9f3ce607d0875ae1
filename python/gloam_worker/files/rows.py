"""What every reader yields."""

from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from gloam_worker.errors import WorkerError

# About four million tokens: beyond any model's context, and as much as a tokenizer can take in a few gigabytes.
LONGEST_ROW = 2**24
TOO_LONG = f"the row has more than {LONGEST_ROW:,} characters, which is the limit; cut it into several"


class Row(NamedTuple):
    line: int  # Where it starts. In a file without lines, its number.
    value: object | WorkerError  # An error, if this row is unreadable and the next ones need not be.


class Verbatim(str):
    """A document's text, which is taught as it is even if it spells messages."""


Rows: TypeAlias = Iterator[Row]
