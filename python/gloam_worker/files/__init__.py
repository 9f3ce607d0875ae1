"""Reads a data file as rows, in little memory, whatever its size. Nothing here knows what a row means."""

from pathlib import Path

from gloam_worker.errors import WorkerError, summarize
from gloam_worker.files import columnar, json_rows, plain_text, table
from gloam_worker.files.decoding import Text, refuse_lfs_pointer
from gloam_worker.files.rows import Rows
from gloam_worker.notes import Notes

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".parquet", ".arrow")
_COMPRESSIONS = (".gz", ".zst", ".xz", ".bz2")


def stem_and_suffix(name: str) -> tuple[str, str]:
    """`a/b` and `.csv`, for `a/b.CSV.gz`."""
    path = Path(name)
    if path.suffix.lower() in _COMPRESSIONS:
        path = path.with_suffix("")
    return str(path).removesuffix(path.suffix), path.suffix.lower()


def read_rows(path: str, is_header: table.IsHeader, notes: Notes) -> Rows:
    """`is_header` says whether a row with these keys would be understood."""
    suffix = stem_and_suffix(path)[1]
    try:
        with Path(path).open("rb") as file:
            refuse_lfs_pointer(file, path)
            if suffix == ".parquet" or file.peek().startswith(b"PAR1"):
                yield from columnar.read_parquet(file, path)
            elif suffix == ".arrow":
                yield from columnar.read_arrow(file, path)
            elif suffix in (".xlsx", ".xls", ".ods", ".zip"):
                raise WorkerError(f"{path} is a workbook or an archive; save the sheet as CSV, or unpack it")
            elif suffix in (".md", ".html", ".pdf", ".docx"):
                raise WorkerError(f"{path} is a document; to teach its text, save that as .txt")
            elif suffix in (".csv", ".tsv"):
                yield from table.read(Text(file, path), "," if suffix == ".csv" else "\t", is_header, notes)
            elif suffix == ".txt":
                yield from plain_text.read(Text(file, path), is_header, notes)
            else:
                yield from json_rows.read(Text(file, path))
    except OSError as error:
        raise WorkerError(f"cannot read the dataset {path}: {error.strerror or summarize(error)}") from error
