"""Takes the rows of a file, or of a request, through a conversion, and gathers what the user should hear."""

from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

from gloam_worker import files, pool, replies
from gloam_worker.errors import SetupError, WorkerError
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

    def read(self, layouts: Layouts, notes: Notes) -> Iterator[Row]:
        if isinstance(self.rows, str):
            return files.read_rows(self.rows, layouts.is_header, notes)
        return (Row(number, row) for number, row in enumerate(self.rows, start=1))

    def locate(self, place: str, number: int) -> str:
        return f"{self.rows}:{place}" if isinstance(self.rows, str) else self.name or f"rows[{number - 1}]"


def convert_rows(
    source: Source,
    layouts: Layouts,
    bad_rows: BadRows,
    convert: Callable[[object, Notes], list[Fields]],
    processes: int = 1,
    choose: Callable[[NumberedRows], NumberedRows] = iter,
) -> Generator[Reply, None, Notes]:
    def convert_some(rows: Iterable[tuple[int, Row]]) -> tuple[list[Reply], Notes]:
        converted, notes = [], Notes()
        for number, (line, value) in rows:
            try:
                if isinstance(value, WorkerError):
                    raise value
                converted += [replies.row(line, number, **fields) for fields in convert(value, notes)]
            except WorkerError as error:
                place = f"{line} (row {number})" if number > line else str(line)  # An array may have no line breaks.
                if bad_rows is BadRows.ERROR or isinstance(error, SetupError):
                    raise WorkerError(f"{source.locate(place, number)}: {error}") from error
                notes.add(Note.BAD_ROWS, f"line {place}: {error}")
        return converted, notes

    all_notes = Notes()
    rows = choose(enumerate(source.read(layouts, all_notes), start=1))
    for converted, notes in pool.in_order(convert_some, rows, processes):
        yield from converted
        all_notes.merge(notes)
    yield from map(replies.note, all_notes.texts())
    return all_notes
