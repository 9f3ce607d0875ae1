"""Takes the rows of a source through a conversion, and gathers what the user should hear."""

import itertools
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

from gloam_worker import files, pool, replies
from gloam_worker.errors import SetupError, WorkerError
from gloam_worker.files import document
from gloam_worker.files.rows import Row
from gloam_worker.layouts import Layouts
from gloam_worker.notes import Note, Notes
from gloam_worker.options import BadRows
from gloam_worker.replies import Reply

Fields: TypeAlias = dict[str, Any]
NumberedRows: TypeAlias = Iterator[tuple[int, Row]]


@dataclass(frozen=True)
class Source:
    """A file's path, or the rows themselves. Messages call those by their index, unless there is a `name` for them."""

    rows: str | list[object]
    name: str = ""

    def read(self, layouts: Layouts, notes: Notes, max_rows: int | None) -> NumberedRows:
        if isinstance(self.rows, str):
            return enumerate(itertools.islice(files.read_rows(self.rows, layouts.is_header, notes), max_rows), start=1)
        return ((number, Row(number, row)) for number, row in enumerate(self.rows[:max_rows], start=1))

    def describe(self, error: WorkerError, line: int, number: int) -> tuple[str, str]:
        """The error with its place: as a message of its own, and for a note, which is shown under the source's name."""
        place = f"{line} (row {number})" if number > line else str(line)  # An array may have no line breaks.
        whole = f"{self.rows}:{place}" if isinstance(self.rows, str) else self.name or f"rows[{number - 1}]"
        return f"{whole}: {error}", f"line {place}: {error}"


@dataclass(frozen=True)
class Documents:
    """Files that are one row each. Every part of a long one has its file's number, so that they stay together."""

    paths: list[str]

    def read(self, _layouts: Layouts, notes: Notes, max_rows: int | None) -> NumberedRows:
        for number, path in enumerate(self.paths[:max_rows], start=1):
            yield from ((number, row) for row in document.read(path, number, notes))

    def describe(self, error: WorkerError, _line: int, number: int) -> tuple[str, str]:
        path = self.paths[number - 1]
        message = str(error) if str(error).startswith((f"{path}:", f"{path} ")) else f"{path}: {error}"
        return message, message


def convert_rows(
    source: Source | Documents,
    layouts: Layouts,
    bad_rows: BadRows,
    convert: Callable[[object, Notes], list[Fields]],
    processes: int = 1,
    choose: Callable[[NumberedRows], NumberedRows] = iter,
    max_rows: int | None = None,
) -> Generator[Reply, None, Notes]:
    def convert_some(rows: Iterable[tuple[int, Row]]) -> tuple[list[Reply], Notes]:
        converted, notes = [], Notes()
        for number, (line, value) in rows:
            try:
                if isinstance(value, WorkerError):
                    raise value
                converted += [replies.row(line, number, **fields) for fields in convert(value, notes)]
            except WorkerError as error:
                message, detail = source.describe(error, line, number)
                if bad_rows is BadRows.ERROR or isinstance(error, SetupError):
                    raise WorkerError(message) from error
                notes.add(Note.BAD_ROWS, detail)
        return converted, notes

    all_notes = Notes()
    rows = choose(source.read(layouts, all_notes, max_rows))
    for converted, notes in pool.in_order(convert_some, rows, processes):
        yield from converted
        all_notes.merge(notes)
    yield from map(replies.note, all_notes.texts())
    return all_notes
