"""CSV and TSV, as programs and spreadsheets write them. The first line that has text is the header."""

import csv
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias

from gloam_worker.errors import WorkerError
from gloam_worker.files.decoding import Text
from gloam_worker.files.rows import LONGEST_ROW, TOO_LONG, Row, Rows
from gloam_worker.notes import Note, Notes
from gloam_worker.replies import counted

IsHeader: TypeAlias = Callable[[Iterable[str]], bool]

SEPARATORS = ",;\t|"
_SNIFFED = 2000  # Characters of the header.
_TITLE_LINES = 20
# A spreadsheet leaves these where it took a text that starts with "=" or "-" for a formula.
_FORMULA_ERRORS = {"#NAME?", "#REF!", "#VALUE!", "#DIV/0!", "#N/A", "#NUM!", "#NULL!", "#ERROR!"}


def read(text: Text, usual_separator: str, is_header: IsHeader, notes: Notes) -> Rows:
    lines = itertools.dropwhile(lambda line: not line[1].strip(SEPARATORS + ' \n"'), text.lines())
    if (first := next(lines, None)) is None:
        return
    place, sample = f"{text.path}:{first[0]}", first[1][:_SNIFFED]
    not_a_header = WorkerError(
        f'{place}: {sample.strip()!r:.80} is not a header with known columns, such as "instruction,output" or "text". '
        "Remove a title above the header, add a header, or rename its columns with --columns OLD=NEW. "
        "A table of prompts with no answers suits --objective grpo"
    )
    try:
        has_columns = not set(sample).isdisjoint(SEPARATORS)
        sniffer = csv.Sniffer()
        sniffer.preferred = list("\t;,|")  # A column's name may well have a comma.
        dialect = sniffer.sniff(sample if has_columns else usual_separator, SEPARATORS)
    except csv.Error as error:
        raise not_a_header from error
    records = _records(text.path, itertools.chain([first], lines), dialect)
    header = [name.strip() for name in next(records)[1]]
    names = [name for name in header if name]
    if not is_header(names):
        raise not_a_header
    if len(set(names)) < len(names):
        raise WorkerError(f'{place}: two columns are named "{max(names, key=names.count)}"; rename one')

    for number, cells in records:
        if [cell.strip() for cell in cells] == header:
            notes.add(Note.REPEATED_HEADER)
        elif number <= _TITLE_LINES and _is_better_header(cells, names, is_header):
            raise WorkerError(f"{place}: this looks like a title, and line {number} like the header; remove the title")
        elif any(cell.strip() for cell in cells):
            yield Row(number, _fields(header, cells, dialect.delimiter))


def _records(
    path: str, lines: Iterable[tuple[int, str]], dialect: type[csv.Dialect]
) -> Iterator[tuple[int, list[str]]]:
    """The cells of each record, with the line on which it starts."""
    held: list[str] = []
    start = size = 0

    def bounded_lines() -> Iterator[str]:
        nonlocal start, size
        for number, line in lines:
            start, size = (start, size + len(line)) if held else (number, len(line))
            if size > LONGEST_ROW:
                raise WorkerError(f"{path}:{start}: {TOO_LONG}. Or is a quote not closed?")
            held.append(line)
            yield line

    csv.field_size_limit(LONGEST_ROW)
    reader = csv.reader(bounded_lines(), dialect, quotechar='"', doublequote=True, strict=True)
    try:
        for cells in reader:
            # Many programs write a TSV with no quoting at all, so that a quote in it is only text.
            if dialect.delimiter == "\t" and len(held) > 1 and _are_whole_rows(held):
                raise csv.Error(f"a quote joins {len(held)} lines that each look like a row")
            yield start, cells
            held.clear()
    except csv.Error as error:
        raise WorkerError(
            f"{path}:{start}: not valid CSV ({error}). Put a cell that has a quote in quotes and double its own, or "
            "save the rows as JSON Lines"
        ) from error


def _are_whole_rows(lines: list[str]) -> bool:
    tabs = [line.count("\t") for line in lines if line.strip()]
    return min(tabs) == max(tabs) > 0


def _is_better_header(cells: list[str], names: list[str], is_header: IsHeader) -> bool:
    """A title such as "Text" passes for a header. Under a true one, a single cell that says "text" proves nothing."""
    found = [name.strip() for cell in cells for name in re.split("[;\t|]", cell, maxsplit=50) if name.strip()]
    return len(found) > 1 and is_header(found) and (len(names) == 1 or not any(is_header([name]) for name in found))


def _fields(header: list[str], cells: list[str], separator: str) -> dict[str, str] | WorkerError:
    """An empty cell is an absent key."""
    pairs = list(itertools.zip_longest(header, cells))
    if any(name and cell is None for name, cell in pairs) or any(name is None and cell for name, cell in pairs):
        return WorkerError(
            f"the row has {counted(len(cells), 'cell')} and the header {len(header)}. Put a text in quotes "
            f"if it has {separator!r} or a line break"
        )
    # pandas writes its index under no name.
    fields = {name or f"column {index}": cell for index, (name, cell) in enumerate(pairs, start=1) if cell}
    for name, cell in fields.items():
        if cell in _FORMULA_ERRORS:
            return WorkerError(f'"{name}" is {cell}, a spreadsheet\'s error value; restore the text')
    return fields
