"""Parquet, and the Arrow files of `save_to_disk`, a few rows at a time. pyarrow is imported only for these."""

from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

from gloam_worker import strict_json
from gloam_worker.errors import WorkerError
from gloam_worker.files.decoding import naming_damage
from gloam_worker.files.rows import Row, Rows

_BATCH_ROWS = 256
_BUFFER_BYTES = 2**20  # Without one, a whole row group is read at once.
_FILE_FORMAT = b"ARROW1\0\0"  # Arrow's file format is this, a stream and an index.


def read_parquet(file: BinaryIO, path: str) -> Rows:
    import pyarrow.parquet

    with naming_damage(path):
        table = pyarrow.parquet.ParquetFile(
            file, buffer_size=_BUFFER_BYTES, pre_buffer=False, arrow_extensions_enabled=True
        )
        yield from _rows(table.iter_batches(_BATCH_ROWS), pyarrow.struct(table.schema_arrow))


def read_arrow(file: BinaryIO, path: str) -> Rows:
    import pyarrow.ipc

    with naming_damage(path):
        if file.read(len(_FILE_FORMAT)) != _FILE_FORMAT:
            file.seek(0)
        stream = pyarrow.ipc.open_stream(file)
        yield from _rows(stream, pyarrow.struct(stream.schema))


def _rows(batches: Iterable[Any], row_type: Any) -> Iterator[Row]:
    rows = (row for batch in batches for row in batch.to_pylist(maps_as_pydicts="strict"))
    for number, row in enumerate(rows, start=1):
        try:
            yield Row(number, _as_written(row, row_type))
        except WorkerError as error:
            yield Row(number, error)


def _as_written(value: object, arrow_type: Any) -> object:
    """Parses what has Arrow's JSON type, and drops the nulls with which a column pads its objects to the same keys.

    A template would print those as arguments. A message keeps its own, as a tool may have returned one.
    """
    match value:
        case str() if getattr(arrow_type, "extension_name", None) == "arrow.json":
            return strict_json.parse(value)
        case list() if value and not isinstance(value[0], int):  # Token ids are many, and need nothing.
            item_type = getattr(arrow_type, "value_type", None)
            return [_as_written(item, item_type) for item in value]
        case dict():
            map_items = getattr(arrow_type, "item_type", None)
            types = {field.name: field.type for field in getattr(arrow_type, "fields", ())}
            kept = ((key, item) for key, item in value.items() if item is not None or "role" in value)
            return {key: _as_written(item, types.get(key, map_items)) for key, item in kept}
        case _:
            return value
