"""Reads a data file as rows, in little memory, whatever its size. Nothing here knows what a row means."""

from collections.abc import Callable, Iterable
from pathlib import Path

from gloam_worker.errors import WorkerError, summarize
from gloam_worker.files import decoding, json_rows, parquet, plain_text, table
from gloam_worker.files.rows import Rows
from gloam_worker.notes import Notes


def read_rows(path: str, is_header: Callable[[Iterable[str]], bool], notes: Notes) -> Rows:
    """`is_header` tells a table's column names from a title above them."""
    suffix = Path(Path(path).name.lower().removesuffix(".gz")).suffix
    try:
        with Path(path).open("rb") as file:
            if file.peek(len(parquet.MAGIC)).startswith(parquet.MAGIC):
                yield from parquet.read(file, path)
            elif suffix == ".parquet":
                decoding.refuse_other_formats(file.peek(), path)
                raise WorkerError(f"{path} is not a Parquet file; download or copy it again")
            elif suffix in (".csv", ".tsv"):
                yield from table.read(decoding.Text(file, path), is_header, notes)
            elif suffix == ".txt":
                yield from plain_text.read(decoding.Text(file, path), notes)
            else:
                yield from json_rows.read(decoding.Text(file, path))
    except OSError as error:
        raise WorkerError(f"cannot read the dataset {path}: {error.strerror or summarize(error)}") from error
