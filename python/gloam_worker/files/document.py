"""A file that is one document among many, whatever it holds. Its text is kept exactly."""

import collections
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path

from xopen import xopen

from gloam_worker.errors import WorkerError, summarize
from gloam_worker.files import plain_text
from gloam_worker.files.decoding import Text, naming_damage, refuse_lfs_pointer
from gloam_worker.files.rows import Row, Rows, Verbatim
from gloam_worker.notes import Note, Notes

_OPENING_BYTES = 8192
_CONTROL = re.compile("[\x01-\x06\x0e-\x19]")


def why_no_text(path: str) -> str | None:
    """What the file is, by its opening, if it is no text. One in a legacy encoding is text, and becomes a bad row."""
    if not Path(path).is_file():
        return "special file" if Path(path).exists() else "broken link"
    try:
        with naming_damage(path), Path(path).open("rb") as file, xopen(file, "rb", threads=0) as unpacked:
            opening = unpacked.read(_OPENING_BYTES)
    except WorkerError:  # Reading it will name the cause.
        return None
    text = opening.decode(json.detect_encoding(opening), "replace")
    if "\0" in text or opening.startswith(b"%PDF-") or ("\ufffd" in text[:-1] and _CONTROL.search(text)):
        return "binary file"
    return "empty file" if len(opening) < _OPENING_BYTES and not text.strip() else None


def read(path: str, index: int, notes: Notes) -> Rows:
    """Its parts, each with `index` for its line; or one bad row, whose message starts with the path."""
    parts = _parts(path)
    try:
        first = list(itertools.islice(parts, 2))
        collections.deque(parts, maxlen=0)  # A fault must show before any part is given, and the file may be huge.
        if len(first) < 2 and not "".join(first).strip():
            raise WorkerError(f"{path} has no text")
    except WorkerError as error:
        yield Row(index, error)
        return
    for count, part in enumerate(first if len(first) < 2 else _parts(path)):
        notes.add(Note.PARTED_TEXT, count=count > 0)
        yield Row(index, {"text": Verbatim(part)})


def _parts(path: str) -> Iterator[str]:
    try:
        with Path(path).open("rb") as file:
            refuse_lfs_pointer(file, path)
            yield from (part for _, part in plain_text.parts(Text(file, path).lines()) if part)
    except OSError as error:
        raise WorkerError(f"{path} cannot be read: {error.strerror or summarize(error)}") from error
