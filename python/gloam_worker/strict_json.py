"""JSON without Python's liberties, which would lose a repeated key or let NaN through to the C++ side."""

import json
import math
from typing import Any

from gloam_worker.errors import WorkerError

DEEPEST_NESTING = 100  # As in src/base/json.cpp.
TOO_DEEP = f"the JSON is nested more than {DEEPEST_NESTING} levels deep, which is the limit"
_SLIPS = {
    ("//", "/*", "#"): "JSON has no comments",
    ("```",): "remove the Markdown fence",
    ("'", "“", "”"): "JSON strings need straight double quotes",
    ("True", "False", "None"): "JSON spells these true, false and null",
}


class UniqueKeys(dict[str, Any]):
    """For a parser that builds an object key by key."""

    def __setitem__(self, key: str, value: Any) -> None:
        if key in self:
            raise ValueError(f'the key "{key}" appears twice')
        super().__setitem__(key, value)


def parse(source: str | bytes) -> object:
    try:
        text = source if isinstance(source, str) else source.decode("utf-8-sig")
        value = _DECODER.decode(text.strip())
    except UnicodeDecodeError as error:
        raise WorkerError(f"byte {error.start + 1} is not UTF-8; convert the text to UTF-8") from error
    except json.JSONDecodeError as error:
        raise WorkerError(f"not valid JSON at character {error.pos + 1} ({_explain(error)})") from error
    except ValueError as error:
        raise WorkerError(f"not valid JSON ({error})") from error
    except RecursionError as error:
        raise WorkerError(TOO_DEEP) from error
    if text.count("[") + text.count("{") > DEEPEST_NESTING:
        _check_nesting(value)
    return value


def _explain(error: json.JSONDecodeError) -> str:
    """The likely cause, in the user's terms where that is possible."""
    before, found = error.doc[: error.pos].rstrip()[-1:], error.doc[error.pos : error.pos + 8]
    if (before == "," and found.startswith(("]", "}"))) or found.strip() == ",":
        return "remove the trailing comma"
    return next((cause for starts, cause in _SLIPS.items() if found.startswith(starts)), error.msg.removesuffix(" at"))


def unwrap(value: object) -> object:
    """Tables and some trainers keep a list or an object as a string of JSON."""
    return parse(value) if isinstance(value, str) else value


def expressible(columns: dict[str, Any]) -> dict[str, Any]:
    """A table may hold what JSON cannot. NaN becomes null, and a time or any other such value becomes its text."""
    result: dict[str, Any] = json.loads(json.dumps(columns, default=str), parse_constant=lambda _: None)
    return result


def _check_nesting(value: object) -> None:
    level = [value]
    for _ in range(DEEPEST_NESTING):
        parents = (item.values() if isinstance(item, dict) else item for item in level if isinstance(item, list | dict))
        level = [child for parent in parents for child in parent if isinstance(child, list | dict)]
    if level:
        raise WorkerError(TOO_DEEP)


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


_DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_float=_finite, parse_constant=_finite)
