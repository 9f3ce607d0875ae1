"""From a file's bytes to its text. xopen unpacks them, and Python tells UTF-8 from UTF-16 and UTF-32."""

import contextlib
import io
import json
import re
from collections.abc import Iterator
from typing import BinaryIO, cast

from xopen import xopen

from gloam_worker.errors import WorkerError, summarize
from gloam_worker.files.rows import LONGEST_ROW, TOO_LONG

_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")


@contextlib.contextmanager
def naming_damage(path: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each library that unpacks has errors of its own.
        raise WorkerError(f"{path} is cut short or damaged ({summarize(error)}); download or copy it again") from error


def refuse_lfs_pointer(file: io.BufferedReader, path: str) -> None:
    if file.peek().startswith(b"version https://git-lfs"):
        raise WorkerError(f"{path} is a Git LFS pointer and not the data; run `git lfs pull` in its folder")


class Text:
    """A file's text, with every line ended by a line feed."""

    def __init__(self, file: BinaryIO, path: str) -> None:
        self.path = path
        self.line = 1  # The one that the next character is on.
        with naming_damage(path):
            source = cast("io.BufferedReader", xopen(file, "rb", threads=0))
            # A stray byte is let through, to be named with its line.
            self._stream = io.TextIOWrapper(source, json.detect_encoding(source.peek(4)), "surrogateescape")

    def read_line(self, most: int) -> str:
        """The rest of the line, or its next `most` characters. Empty at the end of the file."""
        with naming_damage(self.path):
            text = self._stream.readline(most)
        if not text.isascii() and (stray := _ESCAPED_BYTE.search(text)):
            raise WorkerError(
                f"{self.path}:{self.line}: the byte 0x{ord(stray[0]) & 0xFF:02x} is not UTF-8. The file may be in a "
                'legacy encoding such as Windows-1252 or GBK; save it as UTF-8 (in Excel, "CSV UTF-8")'
            )
        self.line += text.endswith("\n")
        return text

    def lines(self) -> Iterator[tuple[int, str]]:
        """The remaining lines, each with its number and its end."""
        while True:
            number, line = self.line, self.read_line(LONGEST_ROW + 1)
            if not line:
                return
            if len(line) > LONGEST_ROW:
                raise WorkerError(f"{self.path}:{number}: {TOO_LONG}")
            yield number, line.removeprefix("\ufeff")  # Files that were joined keep their marks.
