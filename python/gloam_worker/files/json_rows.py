"""JSON Lines, one JSON array of rows, or indented objects one after another. The first line tells which."""

import contextlib
import itertools
import re
from collections.abc import Iterator
from typing import Any

import ijson
from ijson.backends import python as parser  # The C one turns half a surrogate pair into "?", without a word.

from gloam_worker import strict_json
from gloam_worker.errors import WorkerError, summarize
from gloam_worker.files.decoding import Text
from gloam_worker.files.rows import LONGEST_ROW, TOO_LONG, Row, Rows

_CHUNK = 2**16
_NESTING = {"start_map": 1, "start_array": 1, "end_map": -1, "end_array": -1}
_OPENS_INDENTED = re.compile(r"\s*\{(.*:\s*[\[{]+)?\s*\n")


def read(text: Text) -> Rows:
    number, start = text.line, text.read_line(_CHUNK)
    while start.isspace():
        number, start = text.line, text.read_line(_CHUNK)
    if start.lstrip().startswith("[") or _OPENS_INDENTED.fullmatch(start):
        return _Stream(text, number).rows(start)
    if not start.endswith("\n"):
        start += text.read_line(LONGEST_ROW + 1 - len(start))
    if len(start) > LONGEST_ROW:
        raise WorkerError(f"{text.path}:{number}: {TOO_LONG}")
    lines = itertools.chain([(number, start)], text.lines())
    return (Row(number, _parse_line(line)) for number, line in lines if line.strip())


def _parse_line(line: str) -> object:
    try:
        return strict_json.parse(line)
    except WorkerError as error:
        return error


class _Stream:
    """Gives ijson no more than a line at a time, so that the line of each row and of each fault is known."""

    def __init__(self, text: Text, line: int) -> None:
        self._text = text
        self._line = line
        self._held = 0  # Characters read since the chunk in which the last row ended.

    def rows(self, start: str) -> Rows:
        outside = int(start.lstrip().startswith("["))  # The levels around a row.
        depth, builder, line = 0, None, self._line
        try:
            for event, value in self._events(start, several=not outside):
                depth += _NESTING.get(event, 0)
                if depth > strict_json.DEEPEST_NESTING + outside:
                    raise WorkerError(f"{self._text.path}:{self._line}: {strict_json.TOO_DEEP}")
                if builder is None:
                    if event.endswith("_array") and depth <= outside:
                        continue
                    builder, line = ijson.ObjectBuilder(strict_json.UniqueKeys), self._line
                builder.event(event, value)
                if depth == outside:
                    yield Row(line, builder.value)
                    builder, self._held = None, 0
        except (ijson.JSONError, ValueError) as error:
            raise WorkerError(
                f"{self._text.path}:{self._line}: not valid JSON ({summarize(error):.80}). Look for a missing or a "
                "trailing comma, a comment, wrong quotes or a missing end. The file is one array, or one object a row"
            ) from error

    def _events(self, chunk: str, several: bool) -> Iterator[tuple[str, Any]]:
        events = ijson.sendable_list()
        sink = parser.basic_parse_coro(events, multiple_values=several, use_float=True)
        try:
            while chunk:
                sink.send(chunk.encode())
                yield from events
                events.clear()
                if self._held > LONGEST_ROW:
                    raise WorkerError(f"{self._text.path}:{self._line}: {TOO_LONG}")
                self._line, chunk = self._text.line, self._text.read_line(_CHUNK)
                self._held += len(chunk)
            sink.close()
        finally:
            with contextlib.suppress(ijson.JSONError):  # Left halfway, it would complain when it is collected.
                sink.close()
        yield from events
