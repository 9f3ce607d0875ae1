"""Lists and objects that a table keeps as the text of a cell: in JSON, or as Python prints them."""

import ast
import json
import re

from gloam_worker import strict_json
from gloam_worker.errors import WorkerError

_PYTHON_START = re.compile(r"[\s\[({]*[\[({]\s*'")


def unwrap(value: object) -> object:
    """What a string spells, and any other value as it is."""
    if not (isinstance(value, str) and _PYTHON_START.match(value)):
        return strict_json.unwrap(value)
    try:
        return strict_json.parse(json.dumps(ast.literal_eval(value.strip())))
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError) as error:
        raise WorkerError("this is neither JSON nor a Python literal; save the table with JSON in its cells") from error


def unwrap_list(value: object) -> object:
    """The same, for a key that may also have a plain string."""
    return unwrap(value) if isinstance(value, str) and value.lstrip().startswith("[") else value
