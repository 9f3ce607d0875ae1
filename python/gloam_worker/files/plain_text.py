"""A text file, which is one document."""

import itertools
import re
from collections.abc import Iterable, Iterator

from gloam_worker.errors import WorkerError
from gloam_worker.files.decoding import Text
from gloam_worker.files.rows import Row, Rows
from gloam_worker.files.table import SEPARATORS, IsHeader
from gloam_worker.notes import Note, Notes

# A tokenizer takes a text whole, so a longer file is parted: at a blank line, or failing that at any line's end.
_PART = 2**20
_OPENING_LINES = 8
_JSON_ROW = re.compile(r"""^\s*(```\w*\s*)?(\[\s*)*\{\s*["'][^"'\n]+["']\s*:""")


def read(text: Text, is_header: IsHeader, notes: Notes) -> Rows:
    opening = list(itertools.islice(text.lines(), _OPENING_LINES))
    if found := _rows_in([line.strip()[:2000] for _, line in opening if line.strip()], is_header):
        raise WorkerError(
            f"{text.path} seems to hold {found}, but a .txt file is read as one document. Rename it; or, if it is a "
            'document, save it as a row {"text": …} of a .jsonl file'
        )
    for count, (start, part) in enumerate(parts(itertools.chain(opening, text.lines()))):
        notes.add(Note.PARTED_TEXT, count=count > 0)
        if part.strip():
            yield Row(start, {"text": part.strip("\n")})


def parts(numbered_lines: Iterable[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    """Each with the line that it starts on. The last may be empty."""
    start, lines, size = 1, [], 0
    for number, line in numbered_lines:
        lines.append(line)
        size += len(line)
        if size >= (_PART if line.isspace() else 2 * _PART):
            yield start, "".join(lines)
            start, lines, size = number + 1, [], 0
    yield start, "".join(lines)


def _rows_in(lines: list[str], is_header: IsHeader) -> str | None:
    """Notepad adds .txt to any name, and Excel's "Unicode Text" is a table."""
    if _JSON_ROW.match("\n".join(lines)) or sum(bool(_JSON_ROW.match(line)) for line in lines) > len(lines) / 2:
        return "rows of JSON (.jsonl)"
    tabs = [line.count("\t") for line in lines]
    if len(tabs) > 1 and min(tabs) == max(tabs) > 0:
        return "a table (.tsv)"
    if len(lines) > 1 and is_header([lines[0].strip('"')]) and lines[1].startswith('"['):
        return "a table (.csv)"
    for line in lines:
        names = [name.strip(' "') for name in re.split(f"[{SEPARATORS}]", line)]
        is_prose = bool(re.search("[,;] ", line)) and any(is_header([name]) for name in names)  # "Sound, text, film"
        if len(names) > 1 and all(name.count(" ") < 3 for name in names) and is_header(names) and not is_prose:
            return "a table (.csv or .tsv)"
    return None
