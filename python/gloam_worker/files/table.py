"""CSV, as programs and spreadsheets write it."""

import csv
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from gloam_worker.errors import WorkerError
from gloam_worker.files.decoding import Text
from gloam_worker.files.rows import LONGEST_ROW, TOO_LONG, Row, Rows
from gloam_worker.notes import Note, Notes
from gloam_worker.replies import counted

_SEPARATORS = ",;\t|"
_LINES_SEARCHED = 20  # For the header.
# A spreadsheet leaves these where it took a text that starts with "=" or "-" for a formula.
_FORMULA_ERRORS = {"#NAME?", "#REF!", "#VALUE!", "#DIV/0!", "#N/A", "#NUM!", "#NULL!", "#ERROR!"}


@dataclass(frozen=True)
class _Header:
    line: int
    names: list[str]
    separator: str
    padded: bool  # A space follows each separator, and is no part of the cell.


def read(text: Text, is_header: Callable[[Iterable[str]], bool], notes: Notes) -> Rows:
    csv.field_size_limit(LONGEST_ROW)
    lines = text.lines()
    header = _find_header(text.path, lines, is_header, notes)
    if header is None:
        return
    names = [name for name in header.names if name]
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise WorkerError(f'{text.path}:{header.line}: two columns are named "{repeated}"; rename one')

    row_size = 0

    def bounded_lines() -> Iterator[str]:
        nonlocal row_size
        for _, line in lines:
            row_size += len(line)
            if row_size > LONGEST_ROW:
                raise csv.Error(TOO_LONG)
            yield line

    reader = csv.reader(bounded_lines(), delimiter=header.separator, skipinitialspace=header.padded, strict=True)
    while True:
        number, row_size = text.line, 0
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise WorkerError(
                f"{text.path}:{number}: not valid CSV ({error}). Close every quoted cell, and double a quote inside one"
            ) from error
        if cells is None:
            return
        if [cell.strip() for cell in cells] == header.names:
            notes.add(Note.REPEATED_HEADER)
        elif any(cell.strip() for cell in cells):
            yield Row(number, _fields(header, cells))


def _find_header(
    path: str, lines: Iterator[tuple[int, str]], is_header: Callable[[Iterable[str]], bool], notes: Notes
) -> _Header | None:
    """The first line that names known columns, with the separator that parts it into the most. None for no text."""
    above: list[str] = []
    for number, line in itertools.islice(lines, _LINES_SEARCHED):
        readings = [_read_header(number, line, separator) for separator in _SEPARATORS]
        if known := [header for header in readings if is_header(header.names)]:
            notes.add(Note.TITLE_LINES, count=len(above))
            return max(known, key=lambda header: len(header.names))
        if line.strip(_SEPARATORS + ' \n"'):
            above.append(line.strip())
    if not above and next(lines, None) is None:
        return None
    raise WorkerError(
        f"{path}: none of the first {_LINES_SEARCHED} lines is a header with known columns, such as "
        f'"instruction,output" or "text". The file starts with {"".join(above[:1])!r:.80}. Add a header, or rename its '
        "columns with --columns OLD=NEW"
    )


def _read_header(number: int, line: str, separator: str) -> _Header:
    names = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    first, *later = line.rstrip("\n").split(separator)
    padded = bool(later) and not first.startswith(" ") and all(name.startswith(" ") for name in later)
    return _Header(number, [name.strip() for name in names], separator, padded)


def _fields(header: _Header, cells: list[str]) -> dict[str, str] | WorkerError:
    """An empty cell is an absent key."""
    pairs = list(itertools.zip_longest(header.names, cells))
    if any(name and cell is None for name, cell in pairs) or any(name is None and cell for name, cell in pairs):
        return WorkerError(
            f"the row has {counted(len(cells), 'cell')} and the header {len(header.names)}. Put a text in quotes "
            f"if it has {header.separator!r} or a line break"
        )
    # pandas writes its index under no name.
    fields = {name or f"column {index}": cell for index, (name, cell) in enumerate(pairs, start=1) if cell}
    for name, cell in fields.items():
        if cell in _FORMULA_ERRORS:
            return WorkerError(f'"{name}" is {cell}, a spreadsheet\'s error value; restore the text')
    return fields
