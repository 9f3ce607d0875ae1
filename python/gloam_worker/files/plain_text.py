"""A text file, which is one document."""

from gloam_worker.files.decoding import Text
from gloam_worker.files.rows import Row, Rows
from gloam_worker.notes import Note, Notes

# A tokenizer takes a text whole, so a longer file is parted: at a blank line, or failing that at any line's end.
_PART = 2**20


def read(text: Text, notes: Notes) -> Rows:
    start, lines, size = 1, [], 0
    for number, line in text.lines():
        lines.append(line)
        size += len(line)
        if size >= (_PART if line.isspace() else 2 * _PART):
            notes.add(Note.PARTED_TEXT)
            yield from _document(start, lines)
            start, lines, size = number + 1, [], 0
    yield from _document(start, lines)


def _document(start: int, lines: list[str]) -> Rows:
    if (content := "".join(lines).strip("\n")).strip():
        yield Row(start, {"text": content})
