"""What the trackers have in common."""

import enum
import os
import re
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

PROJECT = "gloam"

_URL = re.compile(r"(?<=\w://)(?:[^/\s]*@)?([^?#\s]*)\S*")
_LONGEST_NAME = 200  # In bytes. MLflow's local store makes a file's name of it.


class End(enum.StrEnum):
    FINISHED = "finished"
    STOPPED = "stopped"
    FAILED = "failed"


@dataclass(frozen=True)
class Start:
    folder: Path
    name: str
    config: dict[str, Any]
    earlier_id: str  # Of the run to go on with, or empty.


class Point(NamedTuple):
    step: int
    scalars: dict[str, float]


class Run(Protocol):
    """Each module NAME_run has one as `ClientRun`, which is made from a `Start`."""

    id: str
    place: str  # Where the user can see it.

    def log(self, points: list[Point]) -> None: ...

    def close(self, end: End) -> None: ...


def set_defaults(**variables: object) -> None:
    """A client's arguments would override the user's environment, so gloam's choices go beneath that."""
    for name, value in variables.items():
        if not os.environ.get(name):
            os.environ[name] = str(value)


def without_credentials(value: Any) -> Any:
    """Takes the user, the password and the query out of every URL in a JSON value."""
    match value:
        case str():
            return _URL.sub(r"\1", value)
        case list():
            return list(map(without_credentials, value))
        case dict():
            return {without_credentials(key): without_credentials(each) for key, each in value.items()}
        case _:
            return value


def fitted(name: str, refused: re.Pattern[str]) -> str:
    """A name that has to change gets a checksum, so that it differs from all others, and is the same after a resume."""
    accepted = refused.sub("_", name).encode()[:_LONGEST_NAME].decode(errors="ignore")
    return name if accepted == name else f"{accepted}-{zlib.crc32(name.encode()):08x}"
