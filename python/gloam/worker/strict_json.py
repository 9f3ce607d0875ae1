"""JSON without Python's liberties, which would lose a repeated key or let NaN through to the C++ side."""

import json
import math
from typing import Any

from gloam.worker.errors import WorkerError


def parse(source: str | bytes) -> object:
    try:
        text = source if isinstance(source, str) else source.decode()
        return json.loads(text, object_pairs_hook=_object, parse_float=_finite, parse_constant=_finite)
    except UnicodeDecodeError as error:
        raise WorkerError(f"byte {error.start + 1} is not UTF-8; convert the text to UTF-8") from error
    except json.JSONDecodeError as error:
        raise WorkerError(f"not valid JSON at character {error.pos + 1} ({error.msg})") from error
    except (ValueError, RecursionError) as error:
        raise WorkerError(f"not valid JSON ({error})") from error


def without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    """Tools that export tables give every object every key, so a null means the same as an absent key."""
    return {key: value for key, value in fields.items() if value is not None}


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise ValueError(f'the key "{key}" appears twice')
        fields[key] = value
    return fields


def _finite(literal: str) -> float:
    number = float(literal)
    if not math.isfinite(number):
        raise ValueError(f"{literal} is not a finite number")
    return number
