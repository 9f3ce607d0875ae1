"""Parquet, a few rows at a time."""

import itertools
from typing import BinaryIO

from gloam_worker.errors import WorkerError, summarize
from gloam_worker.files.rows import Row, Rows

MAGIC = b"PAR1"
_BATCH_ROWS = 256
_BUFFER_BYTES = 2**20  # Without one, a whole row group is read at once.


def read(file: BinaryIO, path: str) -> Rows:
    import pyarrow.parquet  # Late, as only this format needs it.

    try:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        batches = (batch.to_pylist(maps_as_pydicts="strict") for batch in table.iter_batches(_BATCH_ROWS))
        for number, row in enumerate(itertools.chain.from_iterable(batches), start=1):
            yield Row(number, _without_padding(row))
    except (pyarrow.ArrowException, ValueError, KeyError) as error:
        raise WorkerError(f"{path} is cut short or damaged ({summarize(error)}); download or copy it again") from error


def _without_padding(value: object) -> object:
    """A column gives each object the keys of all the others, as nulls. A template would print those as arguments."""
    match value:
        case list():
            return [_without_padding(item) for item in value]
        case dict():
            is_message = "role" in value  # Its own nulls are understood, and a tool may have returned one.
            return {key: _without_padding(item) for key, item in value.items() if is_message or item is not None}
        case _:
            return value
