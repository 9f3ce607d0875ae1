"""Bounds the time and memory of a template. Jinja's sandbox bounds neither, and a template is a stranger's program."""

import contextlib
import resource
import signal
from collections.abc import Iterator
from pathlib import Path

from gloam_worker.errors import SetupError

SECONDS = 5  # Of the processor, so that a busy machine raises no alarm.
_SECONDS_A_MESSAGE = 0.01
_GIB = 2


class _OutOfTime(BaseException):
    """Not an `Exception`, which libraries would catch."""


def _interrupt(_signal: int, _frame: object) -> None:
    raise _OutOfTime


@contextlib.contextmanager
def bounded(name: str, messages: int = 0) -> Iterator[None]:
    """`name` is the template's, for the error."""
    seconds = SECONDS + messages * _SECONDS_A_MESSAGE
    limits = resource.getrlimit(resource.RLIMIT_AS)
    in_use = int(Path("/proc/self/statm").read_bytes().split()[0]) * resource.getpagesize()
    room = min(limit for limit in (in_use + _GIB * 2**30, limits[0]) if limit != resource.RLIM_INFINITY)
    signal.signal(signal.SIGPROF, _interrupt)
    try:
        try:
            resource.setrlimit(resource.RLIMIT_AS, (room, limits[1]))
            signal.setitimer(signal.ITIMER_PROF, seconds)
            yield
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
            resource.setrlimit(resource.RLIMIT_AS, limits)
    except (_OutOfTime, MemoryError) as error:
        spent = f"{_GIB} GiB of memory" if isinstance(error, MemoryError) else f"{seconds:.0f} seconds"
        raise SetupError(f"{name} was stopped at its limit of {spent}; look for a loop that runs too long") from error
