"""From a file's bytes to its text: gzip, byte-order marks, UTF-16 and the three kinds of line end."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator

from gloam_worker.errors import WorkerError, summarize
from gloam_worker.files.rows import LONGEST_ROW, TOO_LONG

_GZIP = b"\x1f\x8b"
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or a workbook; unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook; save the sheet as CSV",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; unpack it, or use gzip",
    b"\xfd7zXZ\x00": "compressed with xz; unpack it, or use gzip",
    b"BZh91AY": "compressed with bzip2; unpack it, or use gzip",
    b"ARROW1": "an Arrow file; save it as Parquet",
    b"\xff\xff\xff\xff": "an Arrow file; save it as Parquet",
    b"version https://git-lfs": "a Git LFS pointer and not the data; run `git lfs pull` in its folder",
}
# UTF-32's little-endian mark begins with UTF-16's, and so comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")


def refuse_other_formats(head: bytes, path: str) -> None:
    for magic, description in _OTHER_FORMATS.items():
        if head.startswith(magic):
            raise WorkerError(f"{path} is {description}")


class Text:
    """A file's text, with every line ended by a line feed."""

    def __init__(self, file: io.BufferedReader, path: str) -> None:
        self.path = path
        self.line = 1  # The one that the next character is on.
        source = gzip.GzipFile(fileobj=file) if file.peek(len(_GZIP)).startswith(_GZIP) else file
        try:
            head = source.peek(64)
        except (EOFError, zlib.error) as error:
            raise self._damaged(error) from error
        refuse_other_formats(head, path)
        encoding = _encoding_of(head)
        # A stray byte is let through, to be named with its line.
        errors = "surrogateescape" if encoding == "utf-8-sig" else "strict"
        self._stream = io.TextIOWrapper(source, encoding, errors)

    def read(self, most: int, *, one_line: bool = False) -> str:
        """Empty at the end of the file."""
        try:
            text = self._stream.readline(most) if one_line else self._stream.read(most)
        except (EOFError, zlib.error, UnicodeError) as error:
            raise self._damaged(error) from error
        if not text.isascii() and (stray := _ESCAPED_BYTE.search(text)):
            line = self.line + text.count("\n", 0, stray.start())
            raise WorkerError(
                f"{self.path}:{line}: the byte 0x{ord(stray[0]) & 0xFF:02x} is not UTF-8. The file may be in a legacy "
                'encoding such as Windows-1252 or GBK; save it as UTF-8 (in Excel, "CSV UTF-8")'
            )
        self.line += text.count("\n")
        return text

    def lines(self) -> Iterator[tuple[int, str]]:
        """The remaining lines, each with its number and its end."""
        while True:
            number, line = self.line, self.read(LONGEST_ROW + 1, one_line=True)
            if not line:
                return
            if len(line) > LONGEST_ROW:
                raise WorkerError(f"{self.path}:{number}: {TOO_LONG}")
            yield number, line.removeprefix("\ufeff")  # Files that were joined keep their marks.

    def _damaged(self, error: Exception) -> WorkerError:
        return WorkerError(f"{self.path} is cut short or damaged ({summarize(error)}); download or copy it again")


def _encoding_of(head: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows in the zero half of a first character that is ASCII.
    if len(head) >= 2 and head[:2].count(0) == 1:
        return "utf-16-be" if head[0] == 0 else "utf-16-le"
    return "utf-8-sig"
