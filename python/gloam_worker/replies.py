"""The lines that answer a request."""

from collections.abc import Iterator
from typing import Any, TypeAlias

Reply: TypeAlias = dict[str, Any]
Replies: TypeAlias = Iterator[Reply]


def row(line: int, number: int, **fields: object) -> Reply:
    return {"row": {"line": line, "number": number, **fields}}


def note(text: str) -> Reply:
    return {"note": text}


def result(**fields: object) -> Reply:
    return {"result": fields}


def error(message: str) -> Reply:
    return {"error": message}


def counted(count: int, noun: str) -> str:
    """`1 row`, `2,000 rows`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
