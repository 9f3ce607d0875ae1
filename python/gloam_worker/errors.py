"""The one kind of error that the worker raises on purpose."""

import contextlib
from collections.abc import Iterator


class WorkerError(Exception):
    """A failure that the user can act on. Its message is shown as it is."""


class SetupError(WorkerError):
    """A fault of the model's files or of the options. It may show at a row, but to skip that row would not help."""


class LayoutError(WorkerError):
    """A row that lacks a part of a sample, or has one too many. It may be meant for another objective."""


@contextlib.contextmanager
def located(place: str) -> Iterator[None]:
    """Puts `place: ` before the message of a `WorkerError` raised inside."""
    try:
        yield
    except WorkerError as error:
        raise type(error)(f"{place}: {error}") from error


@contextlib.contextmanager
def trial() -> Iterator[None]:
    """For an attempt that may fail. A fault of the set-up would fail every other attempt too, and is let through."""
    try:
        yield
    except SetupError:
        raise
    except WorkerError:
        pass


def summarize(error: BaseException) -> str:
    """A library's exception in one line."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
