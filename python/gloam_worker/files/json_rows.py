"""JSON Lines, one JSON array of rows, or indented objects one after another. The content tells which."""

import itertools
import json
import re

from gloam_worker import strict_json
from gloam_worker.errors import WorkerError
from gloam_worker.files.decoding import Text
from gloam_worker.files.rows import LONGEST_ROW, TOO_LONG, Row, Rows

_CHUNK = 2**16
_SPACE = re.compile(r"[ \t\n]*")


def read(text: Text) -> Rows:
    number, start = text.line, text.read(_CHUNK, one_line=True)
    while start.isspace():
        number, start = text.line, text.read(_CHUNK, one_line=True)
    if start.lstrip().startswith("["):
        return _Scanner(text, start, number).array()
    if start.strip() == "{":
        return _Scanner(text, start, number).objects()
    if not start.endswith("\n"):
        start += text.read(LONGEST_ROW + 1 - len(start), one_line=True)
    if len(start) > LONGEST_ROW:
        raise WorkerError(f"{text.path}:{number}: {TOO_LONG}")
    lines = itertools.chain([(number, start)], text.lines())
    return (Row(number, _parse_line(line)) for number, line in lines if line.strip())


def _parse_line(line: str) -> object:
    try:
        return strict_json.parse(line.rstrip())
    except WorkerError as error:
        return error


class _Scanner:
    """Takes values off the front of a text, and holds little more than one of them at a time."""

    def __init__(self, text: Text, start: str, line: int) -> None:
        self._text = text
        self._buffer = start
        self._at = 0
        self._line = line  # The one that `_at` is on.

    def array(self) -> Rows:
        self._take("[")
        if not self._take("]"):
            yield self._value()
            while self._take(","):
                if self._next() == "]":
                    raise self._error("not valid JSON (remove the trailing comma)")
                yield self._value()
            if not self._take("]"):
                found = "a comma is missing between two rows" if self._next() else "the file ends inside the array"
                raise self._error(f"not valid JSON: {found}")
        if self._next():
            raise self._error(
                'there is more after the array of rows. In JSON Lines a row is an object: {"messages": …}'
            )

    def objects(self) -> Rows:
        while self._next():
            yield self._value()

    def _value(self) -> Row:
        self._next()
        while True:
            try:
                value, end = strict_json.parse_start(self._buffer, self._at)
                break
            except json.JSONDecodeError as error:
                self._read_on(error)
            except WorkerError as error:
                raise self._error(str(error)) from error
        if end - self._at > LONGEST_ROW:
            raise self._error(TOO_LONG)
        row = Row(self._line, value)
        self._advance(end)
        return row

    def _read_on(self, error: json.JSONDecodeError) -> None:
        """Doubles the buffer, if its end may be the error's only cause."""
        held = len(self._buffer) - self._at
        if error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - len(r"\ud83c\udf06"):
            if held > LONGEST_ROW:
                raise self._error(TOO_LONG)
            if self._fill(max(held, _CHUNK)):
                return
        self._advance(error.pos)
        raise self._error(f"not valid JSON ({strict_json.explain(error)})") from error

    def _next(self) -> str:
        """The next character that is not white space, or nothing at the end."""
        while True:
            if space := _SPACE.match(self._buffer, self._at):
                self._advance(space.end())
            if self._at < len(self._buffer) or not self._fill(_CHUNK):
                return self._buffer[self._at : self._at + 1]

    def _take(self, character: str) -> bool:
        found = self._next() == character
        self._at += found
        return found

    def _advance(self, to: int) -> None:
        self._line += self._buffer.count("\n", self._at, to)
        self._at = to

    def _fill(self, count: int) -> bool:
        if more := self._text.read(count):
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)

    def _error(self, message: str) -> WorkerError:
        return WorkerError(f"{self._text.path}:{self._line}: {message}")
