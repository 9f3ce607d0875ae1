"""Keys and roles, whatever their letter case, width or spacing."""

import functools
import re
import unicodedata
from collections.abc import Mapping
from typing import Any

from gloam_worker.errors import WorkerError

_WORD_BREAK = re.compile(r"[\s-]+|(?<=[a-z])(?=[A-Z][a-z])")


@functools.lru_cache(maxsize=1024)
def plain(name: str) -> str:
    """`Tool Calls`, `toolCalls` and `TOOL-CALLS` are all `tool_calls`."""
    return _WORD_BREAK.sub("_", unicodedata.normalize("NFKC", name).strip()).lower()


def plain_fields(fields: Mapping[str, Any], new_names: Mapping[str, str]) -> dict[str, Any]:
    """With plain keys, renamed; a new name that is empty drops its key.

    So does a null, because tools that export tables give every object every key.
    """
    result: dict[str, Any] = {}
    spelled: dict[str, str] = {}
    for key, value in fields.items():
        name = plain(key)
        if value is None or not (name := new_names.get(name, name)):
            continue
        if name in result and value != result[name]:
            raise WorkerError(f'"{spelled[name]}" and "{key}" both stand for "{name}", and differ; keep one')
        result[name], spelled[name] = value, key
    return result
